// A thread's share of a copy to shared memory: pieces that lie evenly spaced on both sides, so that
// one calculation of their place serves them all.
#pragma once

#include "call.cuh"

namespace sepconv {

struct Strip {
  int shared, shared_step;
  const char* global;
  i64 global_step;
  int first_inside, count_inside;  // these pieces lie in the tensor, and the others become zeros

  // The copies belong to the open group. Pieces of two bytes cannot be copied in the background.
  template <int kBytes, int kUnrolled>
  SEPCONV_DEVICE void start(int count) const {
    const char* from = global;
    if constexpr (kBytes > 2) {
      int to = shared;
#pragma unroll kUnrolled
      for (int i = 0; i < count; ++i, from += global_step, to += shared_step) {
        copy_or_zero_async<kBytes>(is_inside(i), to, from);
      }
    } else {
#pragma unroll 1
      for (int first = 0; first < count; first += kUnrolled) {
        Bits<kBytes> pieces[kUnrolled];
#pragma unroll
        for (int i = 0; i < kUnrolled; ++i, from += global_step) {
          pieces[i] = read_or_zero<kBytes>(is_inside(first + i), from);
        }
#pragma unroll
        for (int i = 0; i < kUnrolled; ++i) {
          write_if(first + i < count, shared + (first + i) * shared_step, pieces[i]);
        }
      }
    }
  }

  SEPCONV_DEVICE bool is_inside(int piece) const {
    return within(piece - first_inside, count_inside);
  }
};

// Calls visit(item) for this thread's share of kItems.
template <int kItems, int kThreads, class Visit>
SEPCONV_DEVICE void share_out(u32 thread, Visit visit) {
  if constexpr (kItems <= kThreads) {
    if (kItems == kThreads || thread < kItems) visit(thread);
  } else {
#pragma unroll 1
    for (u32 item = thread; item < kItems; item += kThreads) visit(item);
  }
}

}  // namespace sepconv
