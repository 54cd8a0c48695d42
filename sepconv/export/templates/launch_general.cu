// Instantiates the general kernels for each type, and launches them on any layer.
#include "general.cuh"
#include "launch.cuh"

namespace sepconv {

using GeneralTf32Product = BuiltFor<GeneralProduct<float, true>, kFirstWithTf32>;

SEPCONV_KERNEL(general_depthwise_float32, GeneralDepthwise<float>)
SEPCONV_KERNEL(general_depthwise_float16, GeneralDepthwise<Half>)
SEPCONV_KERNEL(general_depthwise_bfloat16, GeneralDepthwise<BFloat16>)
SEPCONV_KERNEL(general_depthwise_float64, GeneralDepthwise<double>)
SEPCONV_KERNEL(general_product_tf32, GeneralTf32Product)
SEPCONV_KERNEL(general_product_float32, GeneralProduct<float>)
SEPCONV_KERNEL(general_product_float16, GeneralProduct<Half>)
SEPCONV_KERNEL(general_product_bfloat16, GeneralProduct<BFloat16>)
SEPCONV_KERNEL(general_product_float64, GeneralProduct<double>)

namespace {

i64 shares(i64 items, i64 each) { return (items + each - 1) / each; }

Divisor divisor_of(u64 value) {
  u32 shift = 0;
  while (1ull << shift < value) ++shift;
  return {u32(value), u32((((1ull << shift) - value) << 32) / value + 1), shift};
}

Grid grid_of(i64 images, i64 channels, i64 rows, i64 cols) {
  const i64 count = images * channels * rows * cols;
  return {count, divisor_of(channels), divisor_of(rows), divisor_of(cols)};
}

Strides strides_of(const View& view) {
  return {view.strides[0], view.strides[1], view.strides[2], view.strides[3]};
}

template <class Kernel>
Arguments<typename Kernel::Tiling> arguments_for(const Convolution& given, const Layer& layer) {
  Arguments<typename Kernel::Tiling> arguments = {};
  Call& call = arguments.call;
  call.data.input = given.input.data;
  call.data.pointwise_weight = layer.weight.data;
  call.data.pointwise_bias = layer.bias.data;
  call.data.output = given.output.data;
  call.strides.input = strides_of(given.input);
  call.strides.pointwise_weight = strides_of(layer.weight);
  call.strides.pointwise_bias = layer.bias.strides[0];
  call.strides.output = strides_of(given.output);
  call.in_height = given.input.shape[2];
  call.in_width = given.input.shape[3];
  call.out_height = given.output.shape[2];
  call.pad_top = layer.padding[0];
  call.pad_left = layer.padding[1];
  const auto axis = [&](int i) {
    return FilterAxis{int(layer.weight.shape[2 + i]), int(layer.stride[i]), int(layer.dilation[i])};
  };
  arguments.tiling.rows = axis(0);
  arguments.tiling.cols = axis(1);
  return arguments;
}

template <class Value>
const char* launch_depthwise(Entry entry, const Convolution& call, const Layer& layer,
                             void* stream) {
  using Kernel = GeneralDepthwise<Value>;
  const auto [images, channels, height, width] = call.output.shape;
  auto arguments = arguments_for<Kernel>(call, layer);
  arguments.call.multiplier = divisor_of(channels / call.input.shape[1]);
  arguments.tiling.strips = grid_of(images, channels, shares(height, Kernel::kStripRows), width);
  const i64 blocks = shares(arguments.tiling.strips.count, Kernel::kMaxThreads);
  launch(entry, blocks, Kernel::kMaxThreads, 0, &arguments, stream);
  return entry.name;
}

template <class Kernel>
const char* launch_product(Entry entry, const Convolution& call, const Layer& layer, void* stream) {
  const auto [images, channels, height, width] = call.output.shape;
  const i64 group_inputs = layer.weight.shape[1], groups = call.input.shape[1] / group_inputs;
  const i64 channel_tiles = shares(channels / groups, Kernel::kChannels);
  auto arguments = arguments_for<Kernel>(call, layer);
  auto& tiling = arguments.tiling;
  tiling.pixels = grid_of(images, 1, height, width);
  tiling.channel_tiles = divisor_of(channel_tiles);
  tiling.groups = divisor_of(groups);
  tiling.group_inputs = group_inputs;
  tiling.group_outputs = channels / groups;
  const i64 blocks = shares(tiling.pixels.count, Kernel::kPixels) * groups * channel_tiles;
  launch(entry, blocks, Kernel::kMaxThreads, Kernel::kSharedBytes, &arguments, stream);
  return entry.name;
}

template <class Value>
const char* launch_layer(Entry depthwise, Entry product, const Convolution& call, void* stream) {
  const Layer& layer = call.depthwise.weight.data ? call.depthwise : call.product;
  if (layer.weight.shape[1] == 1) return launch_depthwise<Value>(depthwise, call, layer, stream);
  if (uses_tf32(call)) {
    const Entry rounding = SEPCONV_ENTRY(general_product_tf32);
    return launch_product<GeneralTf32Product>(rounding, call, layer, stream);
  }
  return launch_product<GeneralProduct<Value>>(product, call, layer, stream);
}

}  // namespace

const char* launch_general(const Convolution& call, void* stream) {
  switch (call.type) {
    case Type::kFloat32:
      return launch_layer<float>(SEPCONV_ENTRY(general_depthwise_float32),
                                 SEPCONV_ENTRY(general_product_float32), call, stream);
    case Type::kFloat16:
      return launch_layer<Half>(SEPCONV_ENTRY(general_depthwise_float16),
                                SEPCONV_ENTRY(general_product_float16), call, stream);
    case Type::kBFloat16:
      return launch_layer<BFloat16>(SEPCONV_ENTRY(general_depthwise_bfloat16),
                                    SEPCONV_ENTRY(general_product_bfloat16), call, stream);
    default:
      return launch_layer<double>(SEPCONV_ENTRY(general_depthwise_float64),
                                  SEPCONV_ENTRY(general_product_float64), call, stream);
  }
}

}  // namespace sepconv
