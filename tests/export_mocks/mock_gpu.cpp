// Compiles an export's CUDA source for the emulator, and notes which call each launch belongs to.
#define __device__  // types.cuh comes before the primitives that define it
#define launch_tuned exported_launch_tuned
#define launch_general exported_launch_general
#include "exported.cu"
#undef launch_tuned
#undef launch_general

MockGpu mock_gpu;

namespace sepconv {

const char* launch_tuned(const Convolution& call, void* stream) {
  mock_gpu.convolution = &call;
  return exported_launch_tuned(call, stream);
}

const char* launch_general(const Convolution& call, void* stream) {
  mock_gpu.convolution = &call;
  return exported_launch_general(call, stream);
}

}  // namespace sepconv

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* tensor, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  if (rank != 4 || intptr_t(map) % 64 || intptr_t(tensor) % 16) return CUDA_ERROR_INVALID_VALUE;
  auto& emulated = *(sepconv::TensorMap*)map;
  emulated.data = (char*)tensor;
  emulated.element_bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : 4;
  emulated.rounds_to_tf32 = type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  emulated.is_swizzled = swizzle == CU_TENSOR_MAP_SWIZZLE_128B;
  for (int axis = 0; axis < 4; ++axis) {
    if (steps[axis] != 1) return CUDA_ERROR_INVALID_VALUE;
    emulated.sizes[axis] = sizes[axis];
    emulated.strides[axis] = axis == 0 ? emulated.element_bytes : strides[axis - 1];
    emulated.box[axis] = box[axis];
  }
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, int, int, void*) {
  *function = std::strcmp(name, "cuTensorMapEncodeTiled") ? nullptr : (void*)cuTensorMapEncodeTiled;
  return cudaSuccess;
}
