// Depthwise convolution of 16-bit values on the tensor cores. A block stages a box of images,
// channels, rows and columns as zero-padded planes, whatever the layout. It goes through the
// channels in rounds, each warp with 16 patches of one. Outputs replace their channel's input and
// leave in the output's layout. Shared-memory traffic is the limit, with the tensor cores on the
// largest filters.
#include "banded_product.cuh"
#include "box.cuh"
#include "epilogue.cuh"
#include "filters.cuh"

namespace sepconv {

template <class Config>
struct TensorcoreDepthwise {
  using Value = typename Config::Value;
  using Offset = typename Config::Offset;
  using Product = BandedProduct<Config>;
  using Rows = RowAxis<Config>;
  using Input = Box<Offset, Config::kInputChannelsLast, Config::kInputGroup, Config::kInputLanes,
                    Config::kInputIsRagged>;
  using Output = Box<Offset, Config::kChannelsLast, Config::kOutputGroup, Config::kOutputLanes,
                     Config::kOutputIsRagged>;
  static constexpr int kMaxThreads = Config::kMaxThreads, kMinBlocks = Config::kMinBlocks;

  struct Tiling {
    Grid boxes;
    BoxLayout input, output;
    Position box;                           // its outputs, but its input channels
    Divisor patch_cols, box_images, round;  // `round` channels are computed at a time
    int patches, images, in_channels, in_cols;
    int lead;                  // how far a patch's window starts before its first output's column
    int zeros;                 // the byte offset of a row of them in each slot
    int biases, filters, end;  // byte offsets in shared memory
  };

  // The block's share of the output
  struct Share {
    Position first, extent;
    int in_channel, in_channels;
  };

  // The rows of the input that are staged
  struct StagedRows {
    int window_top, count;  // the first patch's window starts at this one of them
  };

  // Each step finds it again, which takes fewer registers than keeping it.
  static SEPCONV_DEVICE Share locate_share(const Call& call, const Tiling& tiling) {
    const Position index = tiling.boxes.template locate<Config::kChannelsLast>(pinned(blockIdx.x));
    const Position box = tiling.box;
    const int in_channel = index.channel * box.channel;
    const int in_channels = smaller(box.channel, tiling.in_channels - in_channel);
    const Position first = {index.image * box.image, in_channel * Config::kMultiplier,
                            index.row * box.row, index.col * box.col};
    const Position extent = {smaller(box.image, tiling.images - first.image),
                             in_channels * Config::kMultiplier,
                             smaller(box.row, call.out_height - first.row),
                             smaller(box.col, call.out_width - first.col)};
    return {first, extent, in_channel, in_channels};
  }

  static SEPCONV_DEVICE Position locate_patch(const Tiling& tiling, u32 patch) {
    const int col = tiling.patch_cols.peel(patch) * kChunkCols;
    const int image = tiling.box_images.peel(patch);
    return {image, 0, Rows::first_output(patch), col};
  }

  static SEPCONV_DEVICE Shared<float> biases(const Tiling& tiling) { return {tiling.biases}; }

  static SEPCONV_DEVICE Shared<Value> filter(const Tiling& tiling, int channel) {
    return Shared<Value>{tiling.filters} + channel * Product::kFilterCells;
  }

  static SEPCONV_DEVICE StagedRows stage(const Call& call, const Tiling& tiling,
                                         const Share& share) {
    const Position first = share.first, extent = share.extent;
    const int top = first.row * Config::kRowStride - call.pad_top;
    const int left = first.col * Config::kColStride - tiling.lead;
    const int bottom = top + (extent.row - 1) * Config::kRowStride +
                       (Config::kFilterHeight - 1) * Config::kRowDilation + 1;
    const Position corner = {first.image, share.in_channel, larger(top, 0), larger(left, 0)};
    const int rows = larger(smaller(bottom, call.in_height) - corner.row, 0);
    const int cols = smaller(left + tiling.in_cols, call.in_width) - corner.col;

    const auto tap_cell = [&](int channel, u32 tap) {
      return filter(tiling, channel) + (tap + tap / Config::kFilterWidth);
    };
    const auto bias_of = [&](int channel) {
      return depthwise_epilogue<Config>(call, first.channel + smaller(channel, extent.channel - 1))
          .bias;
    };
    const float first_bias = bias_of(threadIdx.x);
    stage_filters<Config, Config::kTapsInFlight>(
        call, first.channel, extent.channel, tap_cell, [&] {
          for (int at = tiling.input.start + threadIdx.x * kVectorBytes; at < tiling.end;
               at += blockDim.x * kVectorBytes) {
            write_if(true, at, Bits<kVectorBytes>{});
          }
          __syncthreads();  // the padding is zero before the data goes between it
          Input(tiling.input, call.input<Value>(corner).address, call.strides.input,
                {extent.image, share.in_channels, rows, cols}, corner.col - left)
              .start_loading();
        });
    for (int i = threadIdx.x; Config::kDepthwiseBias && i < extent.channel; i += blockDim.x) {
      (biases(tiling) + i).store(i == threadIdx.x ? first_bias : bias_of(i));
    }
    wait_for_copies();
    return {top - corner.row, rows};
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
    const int offset = at.image * tiling.output.image_pitch + at.row * tiling.output.row_pitch +
                       at.col * int(sizeof(Value));
    return {at, offset, inside ? share.extent.row - at.row : 0};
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
    const int first_channel = pinned(tiling.round.peel(warp)), first_patch = warp * kWarpPatches;
    const auto patch = [&](int i) {
      return locate_patch(tiling, smaller(first_patch + i, tiling.patches - 1));
    };
    const auto top = [&](Position at) { return staged.window_top + at.row * Config::kRowStride; };
    const Position mine = patch(lane % kWarpPatches);
    const typename Product::Window window = {
        top(mine), staged.count,
        mine.image * tiling.input.image_pitch + mine.col * Config::kColStride * int(sizeof(Value)),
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
    for (int round = 0; round < share.extent.channel; round += tiling.round.value) {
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
    const Share done = locate_share(call, tiling);
    Output(tiling.output, call.output<Value>(done.first).address, call.strides.output, done.extent,
           0)
        .store();
  }
};

}  // namespace sepconv
