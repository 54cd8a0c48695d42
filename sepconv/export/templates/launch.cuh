// What every launch needs of the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "call.cuh"
#include "convolution.h"

namespace sepconv {

#ifdef __CUDA_ARCH__
constexpr int kCompilingFor = __CUDA_ARCH__ / 10;
#else
constexpr int kCompilingFor = 0;
#endif
constexpr int kFirstWithTf32 = 80;

// A kernel whose instructions only some GPUs have. On the others it is empty, and never launched.
template <class Kernel, int kOldest, int kNewest = 1000>
struct BuiltFor : Kernel {
  static SEPCONV_DEVICE void run(const Call& call, const typename Kernel::Tiling& tiling) {
    if constexpr (kOldest <= kCompilingFor && kCompilingFor <= kNewest) Kernel::run(call, tiling);
  }
};

struct Entry {
  const char* name;
  const void* function;
};
#define SEPCONV_ENTRY(name) (sepconv::Entry{#name, (const void*)name})

inline void check(cudaError_t status, const char* step) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or PyTorch would report it again, for a call of its own
  throw std::runtime_error(std::string(step) + " failed: " + cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr which) {
  int device, value;
  check(cudaGetDevice(&device), "cudaGetDevice");
  check(cudaDeviceGetAttribute(&value, which, device), "cudaDeviceGetAttribute");
  return value;
}

inline int device_architecture() {
  return 10 * device_attribute(cudaDevAttrComputeCapabilityMajor) +
         device_attribute(cudaDevAttrComputeCapabilityMinor);
}

// Whether nn.Conv2d would round the factors of the call's product
inline bool uses_tf32(const Convolution& call) {
  return call.allows_tf32 && call.type == Type::kFloat32 && device_architecture() >= kFirstWithTf32;
}

inline void launch(Entry kernel, i64 blocks, int threads, int shared_bytes, void* arguments,
                   void* stream) {
  if (blocks >> 31) throw std::runtime_error("the output needs more than 2^31 blocks of threads");
  check(cudaLaunchKernel(kernel.function, dim3(blocks), dim3(threads), &arguments, shared_bytes,
                         cudaStream_t(stream)),
        kernel.name);
}

}  // namespace sepconv
