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
    // Byte offsets in shared memory. A stage starts with its input, and the first one comes first.
    int gradient_buffer, stage_bytes, output_buffer, taps_buffer;
  };

  struct Piece {
    int image, top, rows, gradient_top, gradient_rows;
  };

  static SEPCONV_DEVICE Piece locate(const Call& call, const Tiling& tiling, u32 index) {
    const int top = tiling.bands.peel(index) * tiling.band_rows, end = top + tiling.band_rows;
    const int reach = (Config::kFilterHeight - 1) * Config::kRowDilation;
    const int first = u32(larger(top + call.pad_top - reach, 0) + kRowStride - 1) / kRowStride;
    const int own = Config::kBiasGradient ? u32(top) / kRowStride : first;
    const int gradient_top = smaller(smaller(first, own), call.out_height);
    const int gradient_end = u32(end - 1 + call.pad_top) / kRowStride + 1;
    return {int(index), top, larger(smaller(end, call.in_height) - top, 0), gradient_top,
            smaller(gradient_end, call.out_height) - gradient_top};
  }

  static SEPCONV_DEVICE void run(const Call& call, const Tiling& tiling) {
    // This block's share, and this thread's
    u32 split = blockIdx.x;
    const int first_channel = tiling.groups.peel(split) * tiling.group_channels;
    const int planes = smaller(tiling.group_channels, tiling.channels - first_channel);
    const int in_area = call.in_height * call.in_width, out_area = call.out_height * call.out_width;
    u32 tap_block = threadIdx.x;
    const int member = tiling.members.peel(tap_block);
    const int out_plane = tiling.team_channels.peel(tap_block) * kOutputsEach;
    const int in_plane = u32(out_plane) / kMultiplier;
    const int patches = (tap_block < Sums::kBlocks) & (in_plane < planes) ? tiling.band_patches : 0;

    const auto input_run = [&](const Piece& piece, int stage, bool wanted) {
      return FlatRun<Value>(call.input<Value>({piece.image, first_channel, piece.top, 0}),
                            wanted ? (planes - 1) * in_area + piece.rows * call.in_width : 0,
                            stage);
    };
    const auto gradient_run = [&](const Piece& piece, int stage, bool wanted) {
      const Position first = {piece.image, first_channel * kMultiplier, piece.gradient_top, 0};
      const int size = (planes * kMultiplier - 1) * out_area + piece.gradient_rows * call.out_width;
      return FlatRun<Value>(call.output<Value>(first), wanted ? size : 0,
                            stage + tiling.gradient_buffer);
    };
    const auto start_loading = [&](int index, int stage, auto meanwhile) {
      const Piece piece = locate(call, tiling, index);
      const bool exists = index < tiling.pieces;
      const auto gradients = gradient_run(piece, stage, exists);
      if constexpr (Config::kFilterGradient) {
        input_run(piece, stage, exists).start_loading([&] { gradients.start_loading(meanwhile); });
      } else {
        gradients.start_loading(meanwhile);
      }
    };
    const auto staged_tap = [&](int plane, int tap) {
      return Shared<float>{tiling.taps_buffer} + (plane * (Sums::kTaps | 1) + tap);
    };

    Sums filter;
    const auto compute = [&](const Piece& piece, int stage) {
      const i64 first_plane = i64(piece.image) * tiling.channels + first_channel;
      const Global<Value> destination = Global<Value>{call.data.input_gradient} +
                                        (first_plane * in_area + piece.top * call.in_width);
      const FlatRun<Value> output(destination, (planes - 1) * in_area + piece.rows * call.in_width,
                                  tiling.output_buffer);
      const auto band = [&](auto origin) {
        return dense_plane(origin + in_plane * in_area, piece.rows, call.in_width);
      };
      const auto input = band(input_run(piece, stage, true).staged());
      const Shared<Value> first_gradient = gradient_run(piece, stage, true).staged();
      const auto gradients = [&](int j) {
        return dense_plane(first_gradient + (out_plane + j) * out_area, piece.gradient_rows,
                           call.out_width);
      };
#pragma unroll 1
      for (u32 index = member; index < patches; index += tiling.members.value) {
        u32 rest = pinned(index);
        const int col = Inputs::first_col(tiling.patch_cols.peel(rest));
        const int row = Inputs::first_row(rest);
        Inputs patch;
        patch.compute(
            call, piece.top + row, col, tap_block, input, piece.top, gradients, piece.gradient_top,
            [&](int j, int tap) { return staged_tap(out_plane + j, tap); }, filter);
        if constexpr (Config::kStagesOutput) {
          patch.input_gradient.store(band(output.staged()), row, col);
        } else if constexpr (Config::kInputGradient) {
          patch.input_gradient.store(band(destination), row, col);
        }
      }
      if constexpr (Config::kStagesOutput) {
        __syncthreads();  // every patch is in the output buffer
        output.store();
      }
    };

    // Stage and compute
    start_loading(split, 0, [&] {
      if constexpr (Config::kInputGradient) {
        stage_filters<Config, Config::kTapsInFlight>(call, first_channel * kMultiplier,
                                                     planes * kMultiplier, staged_tap, [] {});
      }
    });
    int stage = 0;
#pragma unroll 1
    for (int index = split; index < tiling.pieces; index += tiling.splits) {
      wait_for_copies();
      __syncthreads();  // this piece is complete, and the last one's buffers are out of use
      start_loading(index + tiling.splits, tiling.stage_bytes - stage,
                    [&] { compute(locate(call, tiling, index), stage); });
      stage = tiling.stage_bytes - stage;
    }

    // Sum
    if constexpr (Config::kFilterGradient) {
      __syncthreads();  // the buffers are out of use
      const int members = tiling.members.value, teams = tiling.team_channels.value * Sums::kBlocks;
      filter.store_partial(call, split, teams, members, 1, [&](u32 team) {
        const int first_thread = team * members, plane = tiling.team_channels.peel(team);
        const int channel = plane < planes * kMultiplier ? first_channel * kMultiplier + plane : -1;
        return typename Sums::Team{first_thread, channel, int(team)};
      });
    }
  }
};

}  // namespace sepconv
