// Runs a launch one block at a time, with a fibre for each thread. A thread runs until it must wait
// for others, and the order of threads is shuffled for each block and at each barrier.
#include "scheduler.h"

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "checked_memory.h"
#include "machine.h"
#include "ordering.h"

namespace sepconv::machine {

Coordinate thread_index, block_index, block_size, grid_size;

namespace {

constexpr int kMaxThreads = kMaxWarps * kWarpSize;
constexpr size_t kStackBytes = 256 << 10, kGuardBytes = 64 << 10;
constexpr int kFatalSignals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};

enum class State { kRunnable, kAtBarrier, kAtExchange, kAsleep, kDone };

struct Thread {
  ucontext_t start;
  jmp_buf pause;
  bool has_started;
  State state;
};

// Lanes may still read one exchange while others enter the next, hence two buffers.
struct Warp {
  LaneWords words[2][kWarpSize];
  Knowledge knowledge[2];
  int arrived, buffer;
};

void (*kernel)(const void*);
const void* arguments;
Thread threads[kMaxThreads];
Warp warps[kMaxWarps];
char* stacks;
std::vector<int> order;
size_t turn;
std::minstd_rand shuffler;
jmp_buf scheduler;
sigjmp_buf abandon;
char message[512];
bool in_kernel;
thread_local bool is_launching;
struct sigaction earlier_actions[NSIG];

// swapcontext() would make a system call at each switch, and these are most of a launch's time.
[[noreturn]] void resume(int index) {
  thread_index.x = index;
  Thread& thread = threads[index];
  if (thread.has_started) _longjmp(thread.pause, 1);
  thread.has_started = true;
  setcontext(&thread.start);
  fault("the thread could not be started");
}

// Passes control to the next runnable thread, or to the scheduler if there is none.
void yield(State state) {
  Thread& me = threads[thread_index.x];
  me.state = state;
  if (_setjmp(me.pause) != 0) return;
  for (size_t tried = 0; tried < order.size(); ++tried) {
    turn = (turn + 1) % order.size();
    if (threads[order[turn]].state == State::kRunnable) resume(order[turn]);
  }
  _longjmp(scheduler, 1);
}

// A fibre serves the same thread of every block.
void run_thread() {
  for (;;) {
    kernel(arguments);
    yield(State::kDone);
  }
}

void create_fibres() {
  order.resize(block_size.x);
  for (unsigned i = 0; i < block_size.x; ++i) {
    order[i] = i;
    char* stack = stacks + i * (kGuardBytes + kStackBytes) + kGuardBytes;
    mprotect(stack, kStackBytes, PROT_READ | PROT_WRITE);
    ucontext_t& start = threads[i].start;
    getcontext(&start);
    start.uc_stack.ss_sp = stack;
    start.uc_stack.ss_size = kStackBytes;
    makecontext(&start, run_thread, 0);
    threads[i].has_started = false;
  }
}

unsigned count(State state) {
  return std::count_if(threads, threads + block_size.x,
                       [&](const Thread& thread) { return thread.state == state; });
}

void run_block() {
  begin_block();
  forget_order();
  forget_counters();
  for (Warp& warp : warps) warp = {};
  do {
    pass_barrier();
    for (int i : order) threads[i].state = State::kRunnable;
    std::shuffle(order.begin(), order.end(), shuffler);
    if (_setjmp(scheduler) == 0) resume(order[turn = 0]);
  } while (count(State::kAtBarrier) == block_size.x);
  if (count(State::kDone) != block_size.x) {
    fault(
        "deadlock: %u threads wait at a barrier, %u for their warp and %u for a counter or a team, "
        "but the rest never come",
        count(State::kAtBarrier), count(State::kAtExchange), count(State::kAsleep));
  }
}

void on_signal(int number) {
  if (is_launching) fault("the kernel crashed (%s)", strsignal(number));
  sigaction(number, &earlier_actions[number], nullptr);  // not ours: let it strike again
}

// Turns crashes into faults for as long as it lives. The handler has its own stack, since the
// crash may be the overflow of a fibre's.
class CrashGuard {
 public:
  CrashGuard() {
    static char handler_stack[kStackBytes];
    stack_t stack = {};
    stack.ss_sp = handler_stack;
    stack.ss_size = sizeof(handler_stack);
    sigaltstack(&stack, &earlier_stack_);
    struct sigaction action = {};
    action.sa_handler = on_signal;
    action.sa_flags = SA_ONSTACK;
    for (int number : kFatalSignals) sigaction(number, &action, &earlier_actions[number]);
    is_launching = true;
  }

  ~CrashGuard() {
    is_launching = false;
    for (int number : kFatalSignals) sigaction(number, &earlier_actions[number], nullptr);
    sigaltstack(&earlier_stack_, nullptr);
  }

 private:
  stack_t earlier_stack_;
};

}  // namespace

void fault(const char* format, ...) {
  int length = 0;
  if (in_kernel) {
    length = std::snprintf(message, sizeof(message), "block %u, thread %u: ", block_index.x,
                           thread_index.x);
  }
  va_list values;
  va_start(values, format);
  std::vsnprintf(message + length, sizeof(message) - length, format, values);
  va_end(values);
  siglongjmp(abandon, 1);
}

void barrier() { yield(State::kAtBarrier); }

void warp_barrier() {
  Warp& warp = warps[thread_index.x / kWarpSize];
  Knowledge& shared = warp.knowledge[warp.buffer];
  tell(shared);
  exchange({});
  learn(shared);
}

void sleep_until_woken() { yield(State::kAsleep); }

void wake_sleepers() {
  for (int i : order) {
    if (threads[i].state == State::kAsleep) threads[i].state = State::kRunnable;
  }
}

const LaneWords* exchange(const LaneWords& words) {
  const int first = thread_index.x / kWarpSize * kWarpSize;
  Warp& warp = warps[first / kWarpSize];
  LaneWords* lanes = warp.words[warp.buffer];
  std::memcpy(lanes[thread_index.x - first], words, sizeof(words));
  if (++warp.arrived < kWarpSize) {
    yield(State::kAtExchange);
  } else {
    warp.arrived = 0;
    warp.buffer ^= 1;
    for (int i = first; i < first + kWarpSize; ++i) threads[i].state = State::kRunnable;
  }
  return lanes;
}

// Returns null, or the fault. The caller runs one launch at a time, within the device's limits.
extern "C" const char* sepconv_emulate(void (*entry)(const void*), const void* packed,
                                       unsigned blocks, unsigned block_threads, int shared_bytes,
                                       const Tensor* tensors, int tensor_count, unsigned seed) {
  if (stacks == nullptr) {
    void* reserved = mmap(nullptr, kMaxThreads * (kGuardBytes + kStackBytes), PROT_NONE,
                          MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (reserved == MAP_FAILED) return "no memory for the threads' stacks";
    stacks = static_cast<char*>(reserved);
  }
  kernel = entry;
  arguments = packed;
  grid_size.x = blocks;
  block_size.x = block_threads;
  shuffler.seed(seed);
  begin_launch(tensors, tensor_count, shared_bytes);
  create_fibres();

  const CrashGuard guard;
  if (sigsetjmp(abandon, 1) != 0) return message;
  in_kernel = true;
  for (block_index.x = 0; block_index.x < blocks; ++block_index.x) run_block();
  in_kernel = false;
  end_launch();
  return nullptr;
}

}  // namespace sepconv::machine
