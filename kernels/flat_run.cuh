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

  // The whole block calls this; the data is there after wait_for_copies() and a barrier. The ragged
  // ends pass through registers, and `meanwhile` runs before they are waited for.
  template <class Meanwhile>
  SEPCONV_DEVICE void start_loading(Meanwhile meanwhile) const {
    const int at = my_ragged_element();
    const auto element = read_or_zero<kSize>(at < bytes_, global_ + at);
    for_each_vector([&](int at) { copy_async(shared_ + at, global_ + at); });
    meanwhile();
    write_if(at < bytes_, shared_ + at, element);
  }

  SEPCONV_DEVICE void store() const {
    for_each_vector(
        [&](int at) { write_if(true, global_ + at, read<kVectorBytes>(shared_ + at)); });
    const int at = my_ragged_element();
    if (at < bytes_) write_if(true, global_ + at, read<kSize>(shared_ + at));
  }

 private:
  static constexpr int kSize = sizeof(Value);
  static constexpr int kLineBytes = 128;

  SEPCONV_DEVICE int head() const { return smaller(-shared_ & (kVectorBytes - 1), bytes_); }
  SEPCONV_DEVICE int tail() const { return bytes_ - u32(bytes_ - head()) % kVectorBytes; }

  SEPCONV_DEVICE int my_ragged_element() const {
    const int ragged = threadIdx.x * kSize;
    return ragged < head() ? ragged : tail() + ragged - head();
  }

  template <class Move>
  SEPCONV_DEVICE void for_each_vector(Move move) const {
    // Threads count from the start of a cache line, so that each warp moves whole lines.
    const int step = blockDim.x * kVectorBytes;
    int at = head() - int(u64(global_ + head()) % kLineBytes) + threadIdx.x * kVectorBytes;
    if (at < head()) at += step;
#pragma unroll 2
    for (; at < tail(); at += step) move(at);
  }

  char* global_;
  int shared_, bytes_;
};

}  // namespace sepconv
