// The functions that Python calls. They validate a call, allocate its output and launch on the
// current stream of the input's device. A few headers build much faster than torch/extension.h.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "convolution.h"

namespace {

using at::Tensor;
using sepconv::Pair;
using sepconv::Shape;
using Bias = std::optional<Tensor>;
using Integers = std::vector<int64_t>;                // one for both axes, or one for each
using Padding = std::variant<std::string, Integers>;  // or "same", or "valid"

constexpr int64_t kMaxAxis = 1 << 30;  // the kernels' coordinates are 32-bit

struct Conv2d {
  Tensor weight;
  Bias bias;
  Integers stride = {1};
  Padding padding = "valid";
  Integers dilation = {1};
  int64_t groups = 1;
};

thread_local const char* newest_kernel = "";

sepconv::Type type_of(const Tensor& input) {
  const auto type = input.scalar_type();
  if (type == at::kFloat) return sepconv::Type::kFloat32;
  if (type == at::kHalf) return sepconv::Type::kFloat16;
  if (type == at::kBFloat16) return sepconv::Type::kBFloat16;
  TORCH_CHECK(type == at::kDouble,
              "the kernels take float32, float16, bfloat16 and float64, but the input is ", type);
  return sepconv::Type::kFloat64;
}

sepconv::View view_of(const char* name, const Tensor& tensor, const Tensor& input) {
  TORCH_CHECK(tensor.device() == input.device() && tensor.dtype() == input.dtype(), "the input is ",
              input.scalar_type(), " on ", input.device(), ", but the ", name, " is ",
              tensor.scalar_type(), " on ", tensor.device(),
              "; they must have the same type and device");
  TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_neg() &&
                  (tensor.numel() == 0 || tensor.storage().data()),
              "the ", name, " is not a strided array whose values are in memory");
  TORCH_CHECK(!(tensor.requires_grad() && c10::GradMode::is_enabled()), "the ", name,
              " requires a gradient, which this function would lose; call it through ModelNew");
  TORCH_CHECK(!tensor._fw_grad(0).defined(), "forward-mode differentiation is not supported");
  sepconv::View view = {{1, 1, 1, 1}, {}, (char*)tensor.const_data_ptr()};
  for (int axis = 0; axis < tensor.dim(); ++axis) {
    TORCH_CHECK(tensor.size(axis) <= kMaxAxis, "sizes are limited to 2^30, but the ", name, " is ",
                tensor.sizes());
    view.shape[axis] = tensor.size(axis);
    view.strides[axis] = tensor.stride(axis);
  }
  return view;
}

Pair per_axis(const char* name, const Integers& values, int64_t least) {
  TORCH_CHECK(values.size() == 1 || values.size() == 2, name, " must be one integer or two");
  for (const int64_t value : values) {
    TORCH_CHECK(least <= value && value <= kMaxAxis, name, " must be from ", least,
                " to 2^30, but got ", value);
  }
  return {values.front(), values.back()};
}

// Of both sides together
int64_t total_padding(const Padding& padding, int axis, int64_t span, int64_t stride) {
  const auto* name = std::get_if<std::string>(&padding);
  if (!name) return 2 * per_axis("padding", std::get<Integers>(padding), 0)[axis];
  if (*name == "valid") return 0;
  TORCH_CHECK(*name == "same", "padding must be 'same', 'valid' or integers, but got ", *name);
  TORCH_CHECK(stride == 1, "padding='same' needs stride 1, but got ", stride);
  return span - 1;
}

// Turns `shape` from that of the layer's input into that of its output.
sepconv::Layer describe(const Conv2d& given, const Tensor& input, Shape& shape) {
  const Tensor& weight = given.weight;
  TORCH_CHECK(weight.dim() == 4 && weight.numel() > 0 && 0 < given.groups &&
                  weight.size(0) % given.groups == 0,
              "a weight of shape ", weight.sizes(), " is not that of a Conv2d with ", given.groups,
              " groups");
  TORCH_CHECK(shape[1] == weight.size(1) * given.groups, "the layer takes ",
              weight.size(1) * given.groups, " channels, but its input has ", shape[1]);
  sepconv::Layer layer = {view_of("weight", weight, input)};
  if (given.bias) {
    TORCH_CHECK(given.bias->dim() == 1 && given.bias->size(0) == weight.size(0),
                "a weight of shape ", weight.sizes(), " needs a bias of shape [", weight.size(0),
                "], but got ", given.bias->sizes());
    layer.bias = view_of("bias", *given.bias, input);
  }
  layer.stride = per_axis("stride", given.stride, 1);
  layer.dilation = per_axis("dilation", given.dilation, 1);
  shape[1] = weight.size(0);
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t span = (weight.size(2 + axis) - 1) * layer.dilation[axis] + 1;
    const int64_t padding = total_padding(given.padding, axis, span, layer.stride[axis]);
    const int64_t padded = shape[2 + axis] + padding;
    TORCH_CHECK(span <= padded, "the filter spans ", span, axis ? " columns" : " rows",
                ", but the padded input has only ", padded);
    TORCH_CHECK(padded <= kMaxAxis, "sizes are limited to 2^30, but the padded input has ", padded);
    layer.padding[axis] = padding / 2;
    shape[2 + axis] = (padded - span) / layer.stride[axis] + 1;
  }
  return layer;
}

bool is_channels_last(const Tensor& tensor) {
  return tensor.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
}

// Either layer may be null.
Tensor convolve(const Tensor& input, const Conv2d* depthwise, const Conv2d* product, bool tf32) {
  TORCH_CHECK(input.is_cuda(), "the kernels run on a CUDA GPU, but the input is on ",
              input.device(), "; move the model and its input there");
  if (input.dim() == 3) return convolve(input.unsqueeze(0), depthwise, product, tf32).squeeze_(0);
  TORCH_CHECK(input.dim() == 4, "the input must be (N, C, H, W) or (C, H, W), but got ",
              input.sizes());
  TORCH_CHECK(input.numel() > 0 || input.size(0) == 0,
              "only the batch of an input may be empty, but got ", input.sizes());
  sepconv::Convolution call = {type_of(input), tf32, view_of("input", input, input)};
  Shape shape = call.input.shape;
  if (depthwise) {
    call.depthwise = describe(*depthwise, input, shape);
    TORCH_CHECK(depthwise->weight.size(1) == 1, "a depthwise weight has one channel in a group, ",
                "but got ", depthwise->weight.sizes());
  }
  if (product) call.product = describe(*product, input, shape);

  const c10::cuda::CUDAGuard guard(input.device());
  const bool channels_last = is_channels_last(input) ||
                             (depthwise && is_channels_last(depthwise->weight)) ||
                             (product && is_channels_last(product->weight));
  Tensor output =
      at::empty(shape, input.options(),
                channels_last ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous);
  if (output.numel() == 0) return output;
  call.output = view_of("output", output, input);

  void* stream = c10::cuda::getCurrentCUDAStream().stream();
  if (const char* kernel = sepconv::launch_tuned(call, stream)) {
    newest_kernel = kernel;
  } else if (depthwise && product) {
    output.reset();
    return convolve(convolve(input, depthwise, nullptr, tf32), nullptr, product, tf32);
  } else {
    newest_kernel = sepconv::launch_general(call, stream);
  }
  return output;
}

// `tf32` says whether nn.Conv2d may round float32 factors to TF32. Depthwise layers never do.

Tensor depthwise_conv2d_cuda(const Tensor& input, const Tensor& weight, const Bias& bias,
                             const Integers& stride, const Padding& padding,
                             const Integers& dilation, int64_t groups) {
  const Conv2d layer = {weight, bias, stride, padding, dilation, groups};
  return convolve(input, &layer, nullptr, false);
}

Tensor pointwise_conv2d_cuda(const Tensor& input, const Tensor& weight, const Bias& bias,
                             bool tf32) {
  const Conv2d layer = {weight, bias};
  return convolve(input, nullptr, &layer, tf32);
}

Tensor separable_conv2d_cuda(const Tensor& input, const Tensor& depthwise_weight,
                             const Bias& depthwise_bias, const Integers& stride,
                             const Padding& padding, const Integers& dilation, int64_t groups,
                             const Tensor& pointwise_weight, const Bias& pointwise_bias,
                             bool tf32) {
  const Conv2d first = {depthwise_weight, depthwise_bias, stride, padding, dilation, groups};
  const Conv2d second = {pointwise_weight, pointwise_bias};
  return convolve(input, &first, &second, tf32);
}

// For a layer that other constructor arguments have made neither depthwise nor pointwise
Tensor grouped_conv2d_cuda(const Tensor& input, const Tensor& weight, const Bias& bias,
                           const Integers& stride, const Padding& padding, const Integers& dilation,
                           int64_t groups, bool tf32) {
  const Conv2d layer = {weight, bias, stride, padding, dilation, groups};
  return convolve(input, nullptr, &layer, tf32);
}

// The name of the kernel that this thread launched last
std::string last_kernel() { return newest_kernel; }

}  // namespace
