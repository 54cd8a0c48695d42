// Moves a dense run of elements between global and shared memory in 16-byte vectors, wherever the
// run starts. Its shared copy is skewed to the same alignment, and the ragged ends go element by
// element, so nothing outside the run is touched.
#pragma once

#include "call.cuh"

namespace sepconv {

template <class Value>
class FlatRun {
 public:
  // `buffer` is 16-byte aligned and holds the run plus 16 bytes.
  SEPCONV_DEVICE FlatRun(Global<Value> start, int elements, int buffer)
      : global_(start.address),
        shared_(buffer + int(u64(start.address) % kVectorBytes)),
        bytes_(elements * kSize) {}

  SEPCONV_DEVICE Shared<Value> staged() const { return {shared_}; }

  // The whole block calls this; the data is there after wait_for_copies() and a barrier.
  SEPCONV_DEVICE void start_loading() const {
    for_each([&](int at) { copy_async(shared_ + at, global_ + at); },
             [&](int at) { write_if(true, shared_ + at, read<kSize>(global_ + at)); });
  }

  SEPCONV_DEVICE void store() const {
    for_each([&](int at) { write_if(true, global_ + at, read<kVectorBytes>(shared_ + at)); },
             [&](int at) { write_if(true, global_ + at, read<kSize>(shared_ + at)); });
  }

 private:
  static constexpr int kSize = sizeof(Value);
  static constexpr int kLineBytes = 128;

  template <class MoveVector, class MoveElement>
  SEPCONV_DEVICE void for_each(MoveVector move_vector, MoveElement move_element) const {
    const int head = smaller(-shared_ & (kVectorBytes - 1), bytes_);
    const int tail = bytes_ - (bytes_ - head) % kVectorBytes;

    // Threads count from the start of a cache line, so that each warp moves whole lines.
    const int step = blockDim.x * kVectorBytes;
    int at = head - int(u64(global_ + head) % kLineBytes) + threadIdx.x * kVectorBytes;
    if (at < head) at += step;
#pragma unroll 2
    for (; at < tail; at += step) move_vector(at);

    const int ragged = threadIdx.x * kSize;
    at = ragged < head ? ragged : tail + ragged - head;
    if (at < bytes_) move_element(at);
  }

  char* global_;
  int shared_, bytes_;
};

}  // namespace sepconv
