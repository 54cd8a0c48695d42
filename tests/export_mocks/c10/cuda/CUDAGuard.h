// PyTorch's device guard and current stream, for the mock GPU.
#pragma once

#include <cuda_runtime.h>

namespace c10::cuda {

struct CUDAGuard {
  explicit CUDAGuard(Device) {}
};

struct CUDAStream {
  void* stream() const { return mock_gpu.stream; }
};

inline CUDAStream getCurrentCUDAStream() { return {}; }

}  // namespace c10::cuda
