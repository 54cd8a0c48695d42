// NCHW images, treated as flat memory because real rows are rarely aligned. A block owns several
// whole planes of an image, or a band of rows of one plane: either is one dense run of the input
// and one of the filters, and without a multiplier one of the output. Threads compute patches from
// the staged input. Memory bandwidth is the limit for small filters, and arithmetic for large ones.
#include "flat_run.cuh"
#include "patch.cuh"

namespace sepconv {

template <class Config>
struct RegisterDepthwiseFlat {
  using Value = typename Config::Value;
  using Outputs = Patch<Config>;
  static constexpr int kMaxThreads = Config::kMaxThreads, kMinBlocks = Config::kMinBlocks;
  static constexpr int kTaps = Config::kFilterHeight * Config::kFilterWidth;

  static constexpr int kMultiplier = Config::kMultiplier;

  struct Tiling {
    Divisor bands, groups, patch_rows, patch_cols;  // patches are counted within a band
    int channels, group_channels, band_rows;        // channels of the input
    int output_buffer, taps_buffer;  // byte offsets in shared memory; the input comes first
  };

  static SEPCONV_DEVICE void run(const Call& call, const Tiling& tiling) {
    // This block's share
    u32 image = blockIdx.x;
    const int out_top = tiling.bands.peel(image) * tiling.band_rows;
    const int out_rows = smaller(tiling.band_rows, call.out_height - out_top);
    const int in_channel = tiling.groups.peel(image) * tiling.group_channels;
    const int in_planes = smaller(tiling.group_channels, tiling.channels - in_channel);
    const int first_channel = in_channel * kMultiplier, planes = in_planes * kMultiplier;
    const int window_top = out_top * Config::kRowStride - call.pad_top;
    const int window_end = window_top + (out_rows - 1) * Config::kRowStride +
                           (Config::kFilterHeight - 1) * Config::kRowDilation + 1;
    const int in_top = smaller(larger(window_top, 0), call.in_height);
    const int in_rows = smaller(larger(window_end, 0), call.in_height) - in_top;
    const int in_area = call.in_height * call.in_width, out_area = call.out_height * call.out_width;

    // Stage
    const FlatRun<Value> input(call.input<Value>({int(image), in_channel, in_top, 0}),
                               (in_planes - 1) * in_area + in_rows * call.in_width, 0);
    const FlatRun<Value> taps(
        Global<Value>{call.data.depthwise_weight} + i64(first_channel) * kTaps, planes * kTaps,
        tiling.taps_buffer);
    input.start_loading([&] { taps.start_loading([] {}); });
    wait_for_copies();
    __syncthreads();  // the input and the taps are complete

    // Compute
    const Global<Value> destination = call.output<Value>({int(image), first_channel, out_top, 0});
    const FlatRun<Value> output(destination, (planes - 1) * out_area + out_rows * call.out_width,
                                tiling.output_buffer);
    const u32 patches = planes * tiling.patch_rows.value * tiling.patch_cols.value;
#pragma unroll 1
    for (u32 index = threadIdx.x; index < patches; index += blockDim.x) {
      u32 rest = index;
      const int col = Outputs::Cols::first_output(tiling.patch_cols.peel(rest));
      const int row = Outputs::Rows::first_output(tiling.patch_rows.peel(rest));
      const int plane = rest;

      Outputs patch;
      const auto source =
          dense_plane(input.staged() + rest / kMultiplier * in_area, in_rows, call.in_width);
      const Shared<Value> filter = taps.staged() + plane * kTaps;
      patch.convolve(source, window_top - in_top + row * Config::kRowStride,
                     col * Config::kColStride - call.pad_left, [&](int, int tap_row, int tap_col) {
                       flip_tap<Config>(tap_row, tap_col);
                       return (filter + tap_row * Config::kFilterWidth + tap_col).load();
                     });
      patch.finish(call, first_channel + plane);

      if constexpr (Config::kStagesOutput) {
        patch.store(dense_plane(output.staged() + plane * out_area, out_rows, call.out_width), row,
                    col);
      } else {
        patch.store(dense_plane(destination + plane * out_area, out_rows, call.out_width), row,
                    col);
      }
    }

    // Store
    if constexpr (Config::kStagesOutput) {
      __syncthreads();  // every patch is in the output buffer
      output.store();
    }
  }
};

}  // namespace sepconv
