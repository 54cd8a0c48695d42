// As much of the CUDA runtime as an export uses, over the state of a mock GPU.
#pragma once

#include <cstddef>

// Mirrors _State in tests/emulated_export.py.
struct MockGpu {
  int architecture, shared_limit, shared_reserved;
  void* stream;
  const void* convolution;  // which is being launched
  int (*launch)(const void* function, unsigned blocks, unsigned threads, int shared_bytes,
                const void* arguments, void* stream);
};
extern "C" __attribute__((visibility("default"))) MockGpu mock_gpu;

using cudaError_t = int;
using cudaStream_t = void*;
using dim3 = unsigned;
constexpr int cudaSuccess = 0, cudaEnableDefault = 0;
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMaxSharedMemoryPerBlockOptin
};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "the mock GPU refused"; }

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  const int values[] = {mock_gpu.architecture / 10, mock_gpu.architecture % 10,
                        mock_gpu.shared_limit};
  *value = values[which];
  return cudaSuccess;
}

inline cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int bytes) {
  mock_gpu.shared_reserved = bytes;
  return bytes > mock_gpu.shared_limit;
}

inline cudaError_t cudaLaunchKernel(const void* function, dim3 blocks, dim3 threads,
                                    void** arguments, size_t shared_bytes, cudaStream_t stream) {
  return mock_gpu.launch(function, blocks, threads, shared_bytes, arguments[0], stream);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, int, int, void*);
