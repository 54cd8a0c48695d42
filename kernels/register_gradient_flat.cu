// Depthwise gradients of NCHW images, treated as flat memory. A block owns a few channels, and goes
// through its share of the images a piece at a time: whole planes, or a band of rows of one. The
// next piece is copied while this one is computed. Each thread keeps to one channel and one block
// of taps, so the filter's sums stay in registers until the end. Memory bandwidth is the limit for
// small filters, and arithmetic for large ones.
#include "filters.cuh"
#include "flat_run.cuh"
#include "gradient_patch.cuh"

namespace sepconv {

template <class Config>
struct RegisterGradientFlat {
  using Value = typename Config::Value;
  using Inputs = GradientPatch<Config>;
  using Sums = FilterSums<Config>;
  static constexpr int kMaxThreads = Config::kMaxThreads, kMinBlocks = Config::kMinBlocks;
  static constexpr int kMultiplier = Config::kMultiplier, kRowStride = Config::kRowStride;
  // A team's channel is an output's if it sums a filter, and otherwise an input's.
  static constexpr int kOutputsEach = Config::kFilterGradient ? 1 : kMultiplier;

  struct Tiling {
    Divisor groups, bands, patch_cols, members, team_channels;
    int channels, group_channels;  // of the input
    int band_rows, band_patches, pieces, splits;
    // Byte offsets in shared memory. The stages come first, and each starts with its input.
    int gradient_buffer, stage_bytes, output_buffer, taps_buffer;
  };

  // The block's planes, and the thread's part of them
  struct Share {
    int first_channel, planes;
    int in_plane, out_plane, tap_block, first_patch;
  };

  // Rows of the input, and the rows of the output's gradient that they reach
  struct Piece {
    int image, top, rows, gradient_top, gradient_rows;
    int input_elements, gradient_elements;
  };

  static SEPCONV_DEVICE Piece locate(const Call& call, const Tiling& tiling, const Share& share,
                                     u32 index) {
    const bool exists = index < tiling.pieces;
    const int top = tiling.bands.peel(index) * tiling.band_rows, end = top + tiling.band_rows;
    const int rows = larger(smaller(end, call.in_height) - top, 0);
    const int reach = (Config::kFilterHeight - 1) * Config::kRowDilation;
    const int first = u32(larger(top + call.pad_top - reach, 0) + kRowStride - 1) / kRowStride;
    // The bias gradient also reads the piece's own share of the rows; see add_bias().
    const int own = Config::kBiasGradient ? u32(top) / kRowStride : first;
    const int gradient_top = smaller(smaller(first, own), call.out_height);
    const int gradient_end = u32(end - 1 + call.pad_top) / kRowStride + 1;
    const int gradient_rows = smaller(gradient_end, call.out_height) - gradient_top;
    const int inputs = ((share.planes - 1) * call.in_height + rows) * call.in_width;
    const int gradients =
        ((share.planes * kMultiplier - 1) * call.out_height + gradient_rows) * call.out_width;
    return {int(index),
            top,
            rows,
            gradient_top,
            gradient_rows,
            exists ? inputs : 0,
            exists ? gradients : 0};
  }

  static SEPCONV_DEVICE FlatRun<Value> input_run(const Call& call, const Share& share,
                                                 const Piece& piece, int stage) {
    const Position first = {piece.image, share.first_channel, piece.top, 0};
    return {call.input<Value>(first), piece.input_elements, stage};
  }

  static SEPCONV_DEVICE FlatRun<Value> gradient_run(const Call& call, const Tiling& tiling,
                                                    const Share& share, const Piece& piece,
                                                    int stage) {
    const Position first = {piece.image, share.first_channel * kMultiplier, piece.gradient_top, 0};
    return {call.output<Value>(first), piece.gradient_elements, stage + tiling.gradient_buffer};
  }

  static SEPCONV_DEVICE Shared<float> staged_tap(const Tiling& tiling, int plane, int tap) {
    return Shared<float>{tiling.taps_buffer} + (plane * (Sums::kTaps | 1) + tap);
  }

  template <class Meanwhile>
  static SEPCONV_DEVICE void start_loading(const Call& call, const Tiling& tiling,
                                           const Share& share, const Piece& piece, int stage,
                                           Meanwhile meanwhile) {
    const FlatRun<Value> gradients = gradient_run(call, tiling, share, piece, stage);
    if constexpr (Config::kFilterGradient) {
      input_run(call, share, piece, stage).start_loading([&] {
        gradients.start_loading(meanwhile);
      });
    } else {
      gradients.start_loading(meanwhile);
    }
  }

  static SEPCONV_DEVICE void compute(const Call& call, const Tiling& tiling, const Share& share,
                                     const Piece& piece, int stage, Sums& filter) {
    const int in_area = call.in_height * call.in_width, out_area = call.out_height * call.out_width;
    const int offset = share.in_plane * in_area;
    const auto input = dense_plane(input_run(call, share, piece, stage).staged() + offset,
                                   piece.rows, call.in_width);
    const Shared<Value> staged = gradient_run(call, tiling, share, piece, stage).staged();
    const auto gradients = [&](int j) {
      return dense_plane(staged + (share.out_plane + j) * out_area, piece.gradient_rows,
                         call.out_width);
    };
    const auto taps = [&](int j, int tap) { return staged_tap(tiling, share.out_plane + j, tap); };
    const i64 first_plane = i64(piece.image) * tiling.channels + share.first_channel;
    const Global<Value> destination = Global<Value>{call.data.input_gradient} +
                                      (first_plane * in_area + piece.top * call.in_width);
    const FlatRun<Value> output(destination, piece.input_elements, tiling.output_buffer);

#pragma unroll 1
    for (u32 index = share.first_patch; index < tiling.band_patches;
         index += tiling.members.value) {
      u32 rest = pinned(index);
      const int col = Inputs::first_col(tiling.patch_cols.peel(rest));
      const int row = Inputs::first_row(rest);
      Inputs patch;
      patch.compute(call, piece.top + row, col, share.tap_block, input, piece.top, gradients,
                    piece.gradient_top, taps, filter);
      if constexpr (Config::kStagesOutput) {
        patch.input_gradient.store(dense_plane(output.staged() + offset, piece.rows, call.in_width),
                                   row, col);
      } else if constexpr (Config::kInputGradient) {
        patch.input_gradient.store(dense_plane(destination + offset, piece.rows, call.in_width),
                                   row, col);
      }
    }
    if constexpr (Config::kStagesOutput) {
      __syncthreads();  // every patch is in the output buffer
      output.store();
    }
  }

  static SEPCONV_DEVICE void run(const Call& call, const Tiling& tiling) {
    u32 split = blockIdx.x, tap_block = threadIdx.x;
    Share share;
    share.first_channel = tiling.groups.peel(split) * tiling.group_channels;
    share.planes = smaller(tiling.group_channels, tiling.channels - share.first_channel);
    const int member = tiling.members.peel(tap_block);
    share.out_plane = tiling.team_channels.peel(tap_block) * kOutputsEach;
    share.in_plane = u32(share.out_plane) / kMultiplier;
    share.tap_block = Sums::kBlocks > 1 ? tap_block : 0;
    const bool is_idle = (tap_block >= Sums::kBlocks) | (share.in_plane >= share.planes);
    share.first_patch = is_idle ? tiling.band_patches : member;
    const int first_output = share.first_channel * kMultiplier;
    const int outputs = share.planes * kMultiplier;

    // Stage and compute
    Piece piece = locate(call, tiling, share, split);
    start_loading(call, tiling, share, piece, 0, [&] {
      if constexpr (Config::kInputGradient) {
        stage_filters<Config, Config::kTapsInFlight>(
            call, first_output, outputs,
            [&](int plane, int tap) { return staged_tap(tiling, plane, tap); }, [] {});
      }
    });
    Sums filter;
    int stage = 0;
#pragma unroll 1
    for (u32 index = split; index < tiling.pieces; index += tiling.splits) {
      const Piece next = locate(call, tiling, share, index + tiling.splits);
      wait_for_copies();
      __syncthreads();  // this piece is complete, and the previous one's buffers are free
      start_loading(call, tiling, share, next, tiling.stage_bytes - stage,
                    [&] { compute(call, tiling, share, piece, stage, filter); });
      piece = next;
      stage = tiling.stage_bytes - stage;
    }

    // Sum
    if constexpr (Config::kFilterGradient) {
      __syncthreads();  // the buffers are out of use
      const int members = tiling.members.value, teams = tiling.team_channels.value * Sums::kBlocks;
      filter.store_partial(call, split, teams, members, 1, [&](u32 team) {
        const int first_thread = team * members, plane = tiling.team_channels.peel(team);
        const int channel = plane < outputs ? first_output + plane : -1;
        return typename Sums::Team{first_thread, channel, int(team)};
      });
    }
  }
};

}  // namespace sepconv
