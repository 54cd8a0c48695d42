// Dense NCHW tensors, treated as flat memory because real rows are rarely aligned. A block owns
// several whole planes, or a band of rows of one plane: either is one dense run of the input and
// one of the output. Threads compute patches from the staged input. Memory bandwidth is the limit
// for small filters, and arithmetic for large ones.
#include "flat_run.cuh"
#include "patch.cuh"

namespace sepconv {

template <class Config>
struct RegisterDepthwiseFlat {
  using Value = typename Config::Value;
  using Outputs = Patch<Config>;
  static constexpr int kMaxThreads = Config::kMaxThreads, kMinBlocks = Config::kMinBlocks;
  static constexpr int kTaps = Config::kFilterHeight * Config::kFilterWidth;

  struct Tiling {
    Divisor bands, channels, patch_rows, patch_cols;  // patches are counted within a band
    int planes, block_planes, band_rows;
    int output_buffer, taps_buffer;  // byte offsets in shared memory; the input comes first
  };

  static SEPCONV_DEVICE int channel_of(const Tiling& tiling, u32 plane) {
    return tiling.channels.peel(plane);
  }

  template <class Pointer>
  static SEPCONV_DEVICE Plane<Pointer> dense_plane(Pointer origin, int height, int width) {
    return {origin, width, 1, height, width};
  }

  static SEPCONV_DEVICE void run(const Call& call, const Tiling& tiling) {
    // This block's share
    u32 group = blockIdx.x;
    const int out_top = tiling.bands.peel(group) * tiling.band_rows;
    const int out_rows = smaller(tiling.band_rows, call.out_height - out_top);
    const int first_plane = group * tiling.block_planes;
    const int planes = smaller(tiling.block_planes, tiling.planes - first_plane);
    const int window_top = out_top * Config::kRowStride - call.pad_top;
    const int window_end = window_top + (out_rows - 1) * Config::kRowStride +
                           (Config::kFilterHeight - 1) * Config::kRowDilation + 1;
    const int in_top = smaller(larger(window_top, 0), call.in_height);
    const int in_rows = smaller(larger(window_end, 0), call.in_height) - in_top;
    const int in_area = call.in_height * call.in_width, out_area = call.out_height * call.out_width;

    // Stage
    const FlatRun<Value> input(
        Global<Value>{call.data.input} + i64(first_plane) * in_area + in_top * call.in_width,
        (planes - 1) * in_area + in_rows * call.in_width, 0);
    input.start_loading();
    const Shared<float> taps{tiling.taps_buffer};
    for (int i = threadIdx.x; i < planes * kTaps; i += blockDim.x) {
      (taps + i).store(call.tap<Config>(channel_of(tiling, first_plane + i / kTaps),
                                        i % kTaps / Config::kFilterWidth,
                                        i % Config::kFilterWidth));
    }
    wait_for_copies();
    __syncthreads();  // the input and the taps are complete

    // Compute
    const Global<Value> destination =
        Global<Value>{call.data.output} + i64(first_plane) * out_area + out_top * call.out_width;
    const FlatRun<Value> output(destination, (planes - 1) * out_area + out_rows * call.out_width,
                                tiling.output_buffer);
    const u32 patches = planes * tiling.patch_rows.value * tiling.patch_cols.value;
#pragma unroll 1
    for (u32 index = threadIdx.x; index < patches; index += blockDim.x) {
      u32 rest = index;
      const int col = tiling.patch_cols.peel(rest) * Outputs::kCols;
      const int row = tiling.patch_rows.peel(rest) * Outputs::kRows;
      const int plane = rest;

      Outputs patch;
      const auto source = dense_plane(input.staged() + plane * in_area, in_rows, call.in_width);
      patch.convolve(
          source, window_top - in_top + row * Config::kRowStride,
          col * Config::kColStride - call.pad_left, [&](int, int tap_row, int tap_col) {
            return (taps + plane * kTaps + tap_row * Config::kFilterWidth + tap_col).load();
          });
      patch.finish(call, channel_of(tiling, first_plane + plane));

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
