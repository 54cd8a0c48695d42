// What the scheduler and the counters tell the memory checker.
#pragma once

#include <cstdint>

namespace sepconv::machine {

constexpr int kWarpSize = 32, kMaxWarps = 32;

// Mirrors _Tensor in backend.py. Strides are in bytes, largest first.
struct Tensor {
  char* data;
  int64_t element_bytes, is_dense, is_output, sizes[4], strides[4];
};

// An output is dense, and each of its bytes must be written exactly once.
void begin_launch(const Tensor* tensors, int count, int shared_bytes);
void begin_block();
void pass_barrier();
// The copies count as written by `thread` at `time`.
void land_copies_of(int counter, int thread, int time);
void end_launch();

}  // namespace sepconv::machine
