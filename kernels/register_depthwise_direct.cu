// Each thread computes patches straight from global memory, with no shared memory and no barrier;
// the halo that neighbours share comes from the L1 cache. It takes any strides. Vectors run along
// the columns in NCHW and along the channels in NHWC. A thread walks down several patches, so its
// taps are loaded once. Memory bandwidth is the limit while rows are wide and aligned.
#include "patch.cuh"

namespace sepconv {

template <class Config>
struct RegisterDepthwiseDirect {
  using Value = typename Config::Value;
  using Index = typename Config::Index;
  using Outputs = Patch<Config>;
  static constexpr int kMaxThreads = Config::kThreads, kMinBlocks = Config::kMinBlocks;

  struct Tiling {
    Grid strips;
    int strip_rows;
  };

  static SEPCONV_DEVICE void run(const Call& call, const Tiling& tiling) {
    const Index index = Index(blockIdx.x) * blockDim.x + threadIdx.x;
    if (index >= Index(tiling.strips.count)) return;
    const Position strip = tiling.strips.template locate<Config::kChannelsLast>(index);
    Position out = {strip.image, strip.channel * Outputs::kLanes, strip.row * tiling.strip_rows,
                    strip.col * Outputs::kCols};
    const Plane<Global<Value>> output = {
        call.output<Value>({out.image, out.channel, 0, 0}), call.strides.output.row,
        Config::kChannelsLast ? call.strides.output.col : 1, call.out_height, call.out_width};

    const int end_row = smaller(out.row + tiling.strip_rows, call.out_height);
#pragma unroll 1
    do {
      Outputs patch;
      patch.convolve(call, out);
      patch.finish(call, out.channel);
      patch.store(output, out.row, out.col);
      out.row += Outputs::kRows;
    } while (Config::kWalks && out.row < end_row);
  }
};

}  // namespace sepconv
