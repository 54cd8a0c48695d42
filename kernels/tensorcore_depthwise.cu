// Depthwise convolution of 16-bit values on the tensor cores. A block stages a box of images,
// channels, rows and columns as zero-padded planes, whatever the layout. It goes through the
// channels in rounds, each warp with 16 patches of one. Outputs replace their channel's input and
// leave in the output's layout. Shared-memory traffic is the limit, with the tensor cores on the
// largest filters.
#include "banded_product.cuh"
#include "box_tiling.cuh"
#include "epilogue.cuh"
#include "filters.cuh"

namespace sepconv {

template <class Config>
struct TensorcoreDepthwise : Boxes<Config> {
  using Base = Boxes<Config>;
  using Value = typename Config::Value;
  using Input = typename Base::Input;
  using Output = typename Base::Output;
  using Share = typename Base::Share;
  using StagedRows = typename Base::StagedRows;
  using Product = BandedProduct<Config>;
  using Rows = RowAxis<Config>;
  using Tiling = BoxTiling;
  using Base::locate_patch, Base::locate_share;
  static constexpr int kMaxThreads = Config::kMaxThreads, kMinBlocks = Config::kMinBlocks;

  static SEPCONV_DEVICE Shared<float> biases(const Tiling& tiling) { return {tiling.biases}; }

  static SEPCONV_DEVICE Shared<Value> filter(const Tiling& tiling, int channel) {
    return Shared<Value>{tiling.filters} + channel * Product::kFilterCells;
  }

  static SEPCONV_DEVICE StagedRows stage(const Call& call, const Tiling& tiling,
                                         const Share& share) {
    const Position first = share.first, extent = share.extent;
    const auto staged = Base::locate_input(call, tiling, share);
    const auto tap_cell = [&](int channel, u32 tap) {
      return filter(tiling, channel) + (tap + tap / Config::kFilterWidth);
    };
    const auto bias_of = [&](int channel) {
      return depthwise_epilogue<Config>(call, first.channel + smaller(channel, extent.channel - 1))
          .bias;
    };
    const float first_bias = bias_of(threadIdx.x);
    stage_filters<Config, Config::kTapsInFlight>(
        call, first.channel, extent.channel, tap_cell,
        [&] { Base::start_loading_input(call, tiling, share, staged); });
    for (int i = threadIdx.x; Config::kDepthwiseBias && i < extent.channel; i += blockDim.x) {
      (biases(tiling) + i).store(i == threadIdx.x ? first_bias : bias_of(i));
    }
    wait_for_copies();
    return staged.rows();
  }

  // Where this lane's sums go. It has a pair of columns in each of two patches.
  struct Pair {
    Position at;
    int offset, rows;  // within a slot; and the rows from its first to the end of the share
  };

  static SEPCONV_DEVICE Pair locate_pair(const Tiling& tiling, const Share& share, int patch) {
    Position at = locate_patch(tiling, patch);
    const bool inside = (patch < tiling.patches) & (at.image < share.extent.image);
    at.col += threadIdx.x % 4 * 2;
    return {at, Base::output_offset(tiling, at), inside ? share.extent.row - at.row : 0};
  }

  static SEPCONV_DEVICE Shared<Value> destination(const Tiling& tiling, int channel, Pair pair,
                                                  int row) {
    return {Output::slot(tiling.output, channel) + pair.offset + row * tiling.output.row_pitch};
  }

  // An Inf or NaN must reach only the outputs whose window holds it.
  static SEPCONV_DEVICE void compute_tap_by_tap(const Call& call, const Tiling& tiling, int channel,
                                                int first_patch) {
    const Share share = locate_share(call, tiling);
#pragma unroll 1
    for (int i = 0; i < 4 * Product::kRows; ++i) {
      const Pair pair =
          locate_pair(tiling, share, pinned(first_patch) + i / 2 % 2 * kWarpPatches / 2);
      const int row = i / 4 * Config::kRowSpacing, col = i % 2;
      if (row >= pair.rows) continue;
      const Position out = {share.first.image + pair.at.image, share.first.channel + channel,
                            share.first.row + pair.at.row + row,
                            share.first.col + pair.at.col + col};
      const auto finish = depthwise_epilogue<Config>(call, out.channel);
      (destination(tiling, channel, pair, row) + col)
          .store(finish(sum_window<Config, 1>(call, out)));
    }
  }

  // A warp keeps to the same 16 patches in every round, so it locates them once.
  static SEPCONV_DEVICE void compute(const Call& call, const Tiling& tiling, const Share& share,
                                     StagedRows staged) {
    const int lane = threadIdx.x % kWarpSize;
    u32 warp = threadIdx.x / kWarpSize;
    int first_channel = tiling.round_channels.peel(warp);
    // NHWC builds for tall filters have no register to spare for it.
    if (!Config::kChannelsLast || Product::kIsOneBlock) first_channel = pinned(first_channel);
    const int first_patch = warp * kWarpPatches;
    const auto patch = [&](int i) {
      return locate_patch(tiling, smaller(first_patch + i, tiling.patches - 1));
    };
    const auto top = [&](Position at) { return staged.window_top(at); };
    const Position mine = patch(lane % kWarpPatches);
    const typename Product::Window window = {top(mine), staged.count,
                                             Base::window_origin(tiling, mine),
                                             tiling.input.row_pitch, tiling.zeros};
    const Range taps = Rows::taps_inside(top(patch(0)), top(patch(kWarpPatches - 1)), staged.count);
    const Product product(window, taps, tiling.lead - call.pad_left);
    const int my_patch = first_patch + lane / 4;
    Pair pairs[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Pair pair = locate_pair(tiling, share, my_patch + i * kWarpPatches / 2);
      pairs[i] = {pair.at, pinned(pair.offset), pinned(pair.rows)};
    }

    __syncthreads();  // the input is complete
#pragma unroll 1
    for (int round = 0; round < share.extent.channel; round += tiling.round_channels.value) {
      const int channel = round + first_channel;
      const bool has_channel = channel < share.extent.channel;
      typename Product::Sums sums;
      if (has_channel) {
        const float bias = Config::kDepthwiseBias ? (biases(tiling) + channel).load() : 0;
#pragma unroll
        for (int i = 0; i < 4 * Product::kRows; ++i) sums[i / 4][i % 4] = bias;
        product.convolve(filter(tiling, channel),
                         Input::slot(tiling.input, u32(channel) / Config::kMultiplier), sums);
      }

      // All of the channel's input has been read before its outputs replace it.
      if (tiling.patches > kWarpPatches) {
        __syncthreads();
      } else {
        __syncwarp();
      }
      if (!has_channel) continue;
#pragma unroll
      for (int i = 0; i < 2 * Product::kRows; ++i) {
        constexpr auto kActivation = Config::kDepthwiseActivation;
        const float* two = &sums[i / 2][i % 2 * 2];
        const float values[] = {activate<kActivation>(two[0]), activate<kActivation>(two[1])};
        const int row = i / 2 * Config::kRowSpacing;
        destination(tiling, channel, pairs[i % 2], row)
            .template store<2>(values, row < pairs[i % 2].rows);
      }
      if (!Product::is_finite(sums)) compute_tap_by_tap(call, tiling, channel, my_patch);
    }
  }

  static SEPCONV_DEVICE void run(const Call& call, const Tiling& tiling) {
    const Share share = locate_share(call, tiling);
    compute(call, tiling, share, stage(call, tiling, share));
    __syncthreads();  // every output is in its slot
    Base::output_box(call, tiling, locate_share(call, tiling)).store();
  }
};

}  // namespace sepconv
