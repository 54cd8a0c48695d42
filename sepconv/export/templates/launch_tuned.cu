// Launches a tuned kernel on a call that is the one it was planned for, apart from the batch size.
#include <cuda.h>

#include <cstring>
#include <vector>

#include "launch.cuh"

namespace sepconv {

// What the driver needs to encode a tensor map. The innermost axis comes first.
struct BulkCopy {
  int operand;  // among a Call's pointers
  int offset;   // of the map, in the kernel's arguments
  CUtensorMapDataType type;
  CUtensorMapSwizzle swizzle;
  cuuint64_t sizes[4], outer_strides[3];
  cuuint32_t box[4];
};

struct TunedLaunch {
  int images, blocks, threads, shared_bytes;
  std::vector<BulkCopy> copies;
  std::vector<u32> arguments;  // the kernel's Call and Tiling, after the pointers
};

struct TunedKernel {
  Entry entry;
  int architecture, shared_bytes;  // the most that any launch takes
  Convolution planned;
  std::vector<TunedLaunch> launches;  // the largest first; another batch is a sum of them
};

const std::vector<TunedKernel>& tuned_kernels();

namespace {

constexpr size_t kMostLaunches = 32;  // lest a huge batch of small images wait for the host

bool is_aligned(intptr_t bytes) { return bytes % kVectorBytes == 0; }

i64 image_bytes(const View& view, Type type) {
  return view.strides[0] * (type == Type::kFloat64 ? 8 : type == Type::kFloat32 ? 4 : 2);
}

// The stride of an axis with one element is never used.
bool matches(const View& view, const View& planned, bool any_batch = false) {
  for (int axis = 0; axis < 4; ++axis) {
    if (view.shape[axis] != planned.shape[axis] && !(any_batch && axis == 0)) return false;
    if (view.shape[axis] > 1 && view.strides[axis] != planned.strides[axis]) return false;
  }
  return is_aligned(intptr_t(view.data));
}

bool matches(const Layer& layer, const Layer& planned) {
  return matches(layer.weight, planned.weight) && matches(layer.bias, planned.bias) &&
         layer.stride == planned.stride && layer.padding == planned.padding &&
         layer.dilation == planned.dilation;
}

bool applies(const TunedKernel& kernel, const Convolution& call) {
  const Convolution& planned = kernel.planned;
  return call.type == planned.type && matches(call.input, planned.input, true) &&
         matches(call.output, planned.output, true) && matches(call.depthwise, planned.depthwise) &&
         matches(call.product, planned.product) &&
         (!call.product.weight.data || uses_tf32(call) == planned.allows_tf32) &&
         device_architecture() == kernel.architecture &&
         device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) >= kernel.shared_bytes;
}

// Empty unless a few launches add up to the batch and each starts at an aligned image.
std::vector<const TunedLaunch*> cover_batch(const TunedKernel& kernel, const Convolution& call) {
  std::vector<const TunedLaunch*> parts;
  i64 left = call.input.shape[0];
  for (const TunedLaunch& part : kernel.launches) {
    for (; left >= part.images; left -= part.images) {
      const i64 first = call.input.shape[0] - left;
      if (parts.size() == kMostLaunches ||
          !is_aligned(first * image_bytes(call.input, call.type)) ||
          !is_aligned(first * image_bytes(call.output, call.type))) {
        return {};
      }
      parts.push_back(&part);
    }
  }
  if (left != 0) parts.clear();
  return parts;
}

// The runtime finds the driver's function, so that nothing has to link against the driver.
void encode(const BulkCopy& copy, char* tensor, char* arguments) {
  static const auto encode_tiled = [] {
    constexpr int kVersion = 12000;
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kVersion,
                                           cudaEnableDefault, nullptr),
          "looking for cuTensorMapEncodeTiled");
    if (!function) throw std::runtime_error("the CUDA driver has no cuTensorMapEncodeTiled");
    return (decltype(&cuTensorMapEncodeTiled))function;
  }();
  const cuuint32_t every_element[4] = {1, 1, 1, 1};
  const CUresult status = encode_tiled(
      (CUtensorMap*)(arguments + copy.offset), copy.type, 4, tensor, copy.sizes, copy.outer_strides,
      copy.box, every_element, CU_TENSOR_MAP_INTERLEAVE_NONE, copy.swizzle,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with error " + std::to_string(status));
  }
}

void launch_part(Entry entry, const TunedLaunch& part, const Convolution& call, i64 first_image,
                 void* stream) {
  char* const pointers[] = {call.input.data + first_image * image_bytes(call.input, call.type),
                            call.depthwise.weight.data,
                            call.depthwise.bias.data,
                            call.product.weight.data,
                            call.product.bias.data,
                            nullptr,  // no residual
                            call.output.data + first_image * image_bytes(call.output, call.type)};
  static_assert(sizeof(pointers) == sizeof(Call::data));
  constexpr int kMostBytes = 4096;  // of any kernel's arguments
  alignas(sizeof(CUtensorMap)) char arguments[kMostBytes] = {};
  std::memcpy(arguments, pointers, sizeof(pointers));
  std::memcpy(arguments + sizeof(pointers), part.arguments.data(),
              part.arguments.size() * sizeof(u32));
  for (const BulkCopy& copy : part.copies) encode(copy, pointers[copy.operand], arguments);
  launch(entry, part.blocks, part.threads, part.shared_bytes, arguments, stream);
}

}  // namespace

const char* launch_tuned(const Convolution& call, void* stream) {
  for (const TunedKernel& kernel : tuned_kernels()) {
    if (!applies(kernel, call)) continue;
    const auto parts = cover_batch(kernel, call);
    if (parts.empty()) continue;
    // Each device has its own copy of this setting. The call also gives a new thread the context
    // that encoding a tensor map needs.
    check(cudaFuncSetAttribute(kernel.entry.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kernel.shared_bytes),
          "reserving shared memory");
    i64 first_image = 0;
    for (const TunedLaunch* part : parts) {
      launch_part(kernel.entry, *part, call, first_image, stream);
      first_image += part->images;
    }
    return kernel.entry.name;
  }
  return nullptr;
}

}  // namespace sepconv
