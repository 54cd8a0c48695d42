#include "ordering.h"

#include <algorithm>

#include "machine.h"

namespace sepconv::machine {
namespace {

std::vector<Knowledge> knowledge_of_thread;
int now;

void merge(Knowledge& into, const Knowledge& from) {
  into.resize(block_size.x);
  for (size_t i = 0; i < from.size(); ++i) into[i] = std::max(into[i], from[i]);
}

}  // namespace

void forget_order() {
  knowledge_of_thread.assign(block_size.x, {});
  now = 1;
}

int current_time() { return now; }

void tell(Knowledge& others) {
  merge(others, knowledge_of_thread[thread_index.x]);
  others[thread_index.x] = now++;
}

void learn(const Knowledge& others) { merge(knowledge_of_thread[thread_index.x], others); }

bool knows_of(int thread, int time) {
  const Knowledge& mine = knowledge_of_thread[thread_index.x];
  return thread == int(thread_index.x) || (size_t(thread) < mine.size() && mine[thread] >= time);
}

}  // namespace sepconv::machine
