// NHWC. A block owns a slab of neighbouring channels for a run of patches, and its threads lie
// along the channels. Inputs come straight from global memory, but the filters are staged and
// transposed: neighbouring threads' taps lie a whole filter apart, so each load of them would be a
// gather. Memory bandwidth is the limit for small filters, and arithmetic for large ones.
#include "filters.cuh"
#include "patch.cuh"

namespace sepconv {

template <class Config>
struct RegisterDepthwiseSlab {
  using Outputs = Patch<Config>;
  static constexpr int kMaxThreads = Config::kMaxThreads, kMinBlocks = Config::kMinBlocks;
  static constexpr int kLanes = Outputs::kLanes, kSlabThreads = Config::kSlabThreads;
  static constexpr int kSlabChannels = kSlabThreads * kLanes;

  struct Tiling {
    Grid patches;  // of one channel
    Divisor slabs;
    int block_patches;
  };

  static SEPCONV_DEVICE void run(const Call& call, const Tiling& tiling) {
    u32 run = blockIdx.x;
    const int slab = tiling.slabs.peel(run), first_channel = slab * kSlabChannels;
    const int channels = smaller(kSlabChannels, call.out_channels - first_channel);
    stage_filters<Config, Config::kTapsInFlight>(call, first_channel, channels,
                                                 transposed_tap<Config>, [] {});
    __syncthreads();  // the filters are complete

    const int place = threadIdx.x % kSlabThreads;
    if (place * kLanes >= channels) return;
    const u32 first = run * tiling.block_patches;
    const u32 end = smaller(first + tiling.block_patches, u32(tiling.patches.count));
#pragma unroll 1
    for (u32 index = first + threadIdx.x / kSlabThreads; index < end;
         index += blockDim.x / kSlabThreads) {
      u32 image = index;
      const int col = tiling.patches.cols.peel(image), row = tiling.patches.rows.peel(image);
      const Position out =
          Outputs::first_output({int(image), slab * kSlabThreads + place, row, col});
      const auto filters = transposed_filters<Config>(pinned(place) * kLanes);
      Outputs patch;
      patch.convolve(call, out, filters);
      patch.finish(call, out.channel);
      patch.store(call, out);
    }
  }
};

}  // namespace sepconv
