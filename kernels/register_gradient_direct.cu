// Depthwise gradients straight from global memory, for any strides. A block owns a slab of
// channels, one block of taps and a share of the patches. Each thread keeps to its channels, so the
// filter's sums stay in registers until the end. In NHWC threads lie along the channels; otherwise
// a slab is one channel and they lie along its rows. Memory bandwidth is the limit for small
// filters, and arithmetic for large ones.
#include "filters.cuh"
#include "gradient_patch.cuh"

namespace sepconv {

template <class Config>
struct RegisterGradientDirect {
  using Value = typename Config::Value;
  using Inputs = GradientPatch<Config>;
  using Sums = FilterSums<Config>;
  static constexpr int kMaxThreads = Config::kMaxThreads, kMinBlocks = Config::kMinBlocks;
  static constexpr int kLanes = Config::kPatchLanes;
  // A thread's channel is an output's if it sums a filter, and otherwise an input's.
  static constexpr int kOutputsEach = Config::kFilterGradient ? 1 : Config::kMultiplier;

  struct Tiling {
    Grid patches;  // of one channel
    Strides input_gradient;
    Divisor slabs, slab_threads;
    int splits, members;
  };

  static SEPCONV_DEVICE void run(const Call& call, const Tiling& tiling) {
    const int tap_block = blockIdx.x % Sums::kBlocks;
    u32 split = blockIdx.x / Sums::kBlocks;
    const int slab_threads = tiling.slab_threads.value, slab_channels = slab_threads * kLanes;
    const int first_channel = tiling.slabs.peel(split) * slab_channels;
    const int channels =
        smaller(slab_channels, int(u32(call.out_channels) / kOutputsEach) - first_channel);
    if constexpr (Config::kInputGradient) {
      stage_filters<Config, Config::kTapsInFlight>(call, first_channel * kOutputsEach,
                                                   channels * kOutputsEach, transposed_tap<Config>,
                                                   [] {});
      __syncthreads();  // the filters are complete
    }

    // Compute
    u32 member = threadIdx.x;
    const int place = tiling.slab_threads.peel(member) * kLanes, members = tiling.members;
    const int out_channel = (first_channel + place) * kOutputsEach;
    const int in_channel = u32(out_channel) / Config::kMultiplier;
    // The splits take turns, so that the whole grid moves through memory together.
    const u32 end = place < channels ? u32(tiling.patches.count) : 0;
    Sums filter;
#pragma unroll 1
    for (u32 index = split * members + member; index < end; index += tiling.splits * members) {
      u32 rest = index;
      const int col = Inputs::first_col(tiling.patches.cols.peel(rest));
      const int row = Inputs::first_row(tiling.patches.rows.peel(rest)), image = rest;
      const auto gradients = [&](int j) {
        return Plane<Global<Value>>{
            call.output<Value>({image, out_channel + j, 0, 0}), call.strides.output.row,
            Config::kGradientColPitch ? Config::kGradientColPitch : call.strides.output.col,
            call.out_height, call.out_width};
      };
      const int my_filters = pinned(place) * kOutputsEach;
      Inputs patch;
      patch.compute(
          call, row, col, tap_block, input_plane<Config>(call, image, in_channel), 0, gradients, 0,
          [&](int j, int tap) { return transposed_tap<Config>(my_filters + j, tap); }, filter);
      if constexpr (Config::kInputGradient) {
        patch.store(call, tiling.input_gradient, {image, in_channel, row, col});
      }
    }

    // Sum
    if constexpr (Config::kFilterGradient) {
      if constexpr (Config::kInputGradient) __syncthreads();  // the filters are out of use
      filter.store_partial(call, split, channels / kLanes, members, slab_threads, [&](int team) {
        return typename Sums::Team{team, first_channel + team * kLanes, tap_block};
      });
    }
  }
};

}  // namespace sepconv
