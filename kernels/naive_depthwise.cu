// One thread computes one output straight from global memory, for any strides. Nothing is reused
// except by the caches, so a load and its index arithmetic for every tap are the limit.
#include "epilogue.cuh"
#include "filters.cuh"

namespace sepconv {

template <class Config>
struct NaiveDepthwise {
  using Value = typename Config::Value;
  using Index = typename Config::Index;
  using Tiling = Grid;
  static constexpr int kMaxThreads = Config::kThreads, kMinBlocks = 1;
  static constexpr int kUnroll = 8;  // taps on each axis

  static SEPCONV_DEVICE void run(const Call& call, const Grid& outputs) {
    const Index index = Index(blockIdx.x) * blockDim.x + threadIdx.x;
    if (index >= Index(outputs.count)) return;
    const Position out = outputs.locate<Config::kChannelsLast>(index);
    const Sum<Value> sum = sum_window<Config, kUnroll>(call, out);
    call.output<Value>(out).store(depthwise_epilogue<Config>(call, out.channel)(sum));
  }
};

}  // namespace sepconv
