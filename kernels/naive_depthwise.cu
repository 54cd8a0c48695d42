// One thread computes one output straight from global memory, for any strides. Nothing is reused
// except by the caches, so a load and its index arithmetic for every tap are the limit.
#include "epilogue.cuh"

namespace sepconv {

template <class Config>
struct NaiveDepthwise {
  using Value = typename Config::Value;
  using Index = typename Config::Index;
  using Tiling = Grid;
  static constexpr int kMaxThreads = Config::kThreads, kMinBlocks = 1;

  static SEPCONV_DEVICE void run(const Call& call, const Grid& outputs) {
    const Index index = Index(blockIdx.x) * blockDim.x + threadIdx.x;
    if (index >= Index(outputs.count)) return;
    const Position out = outputs.locate<Config::kChannelsLast>(index);

    Sum<Value> sum = 0;
    for (int tap_row = 0; tap_row < Config::kFilterHeight; ++tap_row) {
      for (int tap_col = 0; tap_col < Config::kFilterWidth; ++tap_col) {
        const Position in = {
            out.image, call.source_channel(out.channel),
            out.row * Config::kRowStride + tap_row * Config::kRowDilation - call.pad_top,
            out.col * Config::kColStride + tap_col * Config::kColDilation - call.pad_left};
        const bool inside = within(in.row, call.in_height) && within(in.col, call.in_width);
        sum += call.input<Value>(in).load_or_zero(inside) *
               call.tap<Config>(out.channel, tap_row, tap_col);
      }
    }
    call.output<Value>(out).store(depthwise_epilogue<Config>(call, out.channel)(sum));
  }
};

}  // namespace sepconv
