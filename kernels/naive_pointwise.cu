// One thread computes one output as a dot product over the channels, for any strides. Two loads
// for every multiply-add are the limit.
#include "epilogue.cuh"

namespace sepconv {

template <class Config>
struct NaivePointwise {
  using Value = typename Config::Value;
  using Index = typename Config::Index;
  using Tiling = Grid;
  static constexpr int kMaxThreads = Config::kThreads, kMinBlocks = 1;

  static SEPCONV_DEVICE void run(const Call& call, const Grid& outputs) {
    const Index index = Index(blockIdx.x) * blockDim.x + threadIdx.x;
    if (index >= Index(outputs.count)) return;
    const Position out = outputs.locate<Config::kChannelsLast>(index);

    Sum<Value> sum = 0;
    for (int channel = 0; channel < call.mid_channels; ++channel) {
      const auto value = call.input<Value>({out.image, channel, out.row, out.col}).load();
      const auto weight = call.pointwise_weight<Value>(out.channel, channel).load();
      sum += pointwise_factor<Config>(value) * pointwise_factor<Config>(weight);
    }
    store_pointwise<Config>(call, out, sum);
  }
};

}  // namespace sepconv
