// Counters in shared memory, and the barriers of teams, which behave like them.
#include <map>
#include <utility>

#include "checked_memory.h"
#include "machine.h"
#include "ordering.h"
#include "scheduler.h"

namespace sepconv::machine {
namespace {

struct Counter {
  int expected, arrived = 0, round = 0;
  Knowledge arriving, ended;
  int last_thread, last_time;  // of the arrival that ended the last round
  bool has_landed = true;
};

std::map<int, Counter> counters;  // by offset; a team's barrier has a negative one

Counter& counter_at(int offset) {
  const auto found = counters.find(offset);
  if (found == counters.end()) fault("the counter at byte %d was never reset", offset);
  return found->second;
}

}  // namespace

void forget_counters() { counters.clear(); }

void reset_counter(int offset, int arrivals) {
  const long long contents = 0;
  write_shared(offset, &contents, sizeof(contents));
  counters[offset] = {arrivals};
}

void arrive(int offset) {
  Counter& counter = counter_at(offset);
  const int time = current_time();
  tell(counter.arriving);
  if (++counter.arrived < counter.expected) return;
  counter.arrived = 0;
  ++counter.round;
  counter.ended = std::exchange(counter.arriving, {});
  counter.last_thread = thread_index.x;
  counter.last_time = time;
  counter.has_landed = false;
  wake_sleepers();
}

void wait_for_round(int offset, int parity) {
  if (long long contents; offset >= 0) read_shared(offset, &contents, sizeof(contents));
  Counter& counter = counter_at(offset);
  while (counter.round % 2 == parity) sleep_until_woken();
  learn(counter.ended);
  if (!counter.has_landed) land_copies_of(offset, counter.last_thread, counter.last_time);
  counter.has_landed = true;
}

void team_barrier(int number, int threads) {
  const int offset = -1 - number;
  const Counter& counter = counters.try_emplace(offset, Counter{threads}).first->second;
  // The second meeting tells each thread that the others stood still until the last had come.
  for (int meeting = 0; meeting < 2; ++meeting) {
    const int parity = counter.round % 2;
    arrive(offset);
    wait_for_round(offset, parity);
  }
}

}  // namespace sepconv::machine
