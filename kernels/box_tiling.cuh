// How the tensor-core kernels cut a call into boxes of images, channels, rows and columns, and a
// box into patches of 8 columns. A block owns one box, and stages its input as zero-padded planes.
#pragma once

#include "axis.cuh"
#include "box.cuh"

namespace sepconv {

constexpr int kWarpPatches = 16, kChunkCols = 8;

struct BoxTiling {
  Grid boxes;
  BoxLayout input, output;
  Position box;  // its size: channels of the input, rows and columns of the output
  Divisor patch_cols, box_images;
  Divisor round_channels;  // how many are computed at a time
  int patches, images, in_channels, in_cols;
  int lead;                  // how far a patch's window starts before its first output's column
  int zeros;                 // the byte offset of a row of zeros within each input slot
  int biases, filters, end;  // byte offsets in shared memory
};

template <class Config>
struct Boxes {
  using Value = typename Config::Value;
  using Offset = typename Config::Offset;
  using Rows = RowAxis<Config>;
  using Input = Box<Offset, Config::kInputChannelsLast, Config::kInputGroup, Config::kInputLanes,
                    Config::kInputIsRagged>;
  using Output = Box<Offset, Config::kChannelsLast, Config::kOutputGroup, Config::kOutputLanes,
                     Config::kOutputIsRagged>;

  // The block's share of the output
  struct Share {
    Position first, extent;
    int in_channel, in_channels;
  };

  // The rows of the input that are staged
  struct StagedRows {
    int first_window;  // where the first patch's window starts; negative in the padding
    int count;

    SEPCONV_DEVICE int window_top(Position patch) const {
      return first_window + patch.row * Config::kRowStride;
    }
  };

  // The part of the input that is staged. The first patch's window starts at `top` and `left`.
  struct Staged {
    Position corner;
    int top, left, height, width;

    SEPCONV_DEVICE StagedRows rows() const { return {top - corner.row, height}; }
  };

  static SEPCONV_DEVICE Position locate_box(const BoxTiling& tiling) {
    return tiling.boxes.template locate<Config::kChannelsLast>(pinned(blockIdx.x));
  }

  // Calling this again takes fewer registers than keeping the result.
  static SEPCONV_DEVICE Share locate_share(const Call& call, const BoxTiling& tiling) {
    const Position index = locate_box(tiling);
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

  static SEPCONV_DEVICE Position locate_patch(const BoxTiling& tiling, u32 patch) {
    const int col = tiling.patch_cols.peel(patch) * kChunkCols;
    const int image = tiling.box_images.peel(patch);
    return {image, 0, Rows::first_output(patch), col};
  }

  static SEPCONV_DEVICE Staged locate_input(const Call& call, const BoxTiling& tiling,
                                            const Share& share) {
    const Position first = share.first, extent = share.extent;
    const int top = first.row * Config::kRowStride - call.pad_top;
    const int left = first.col * Config::kColStride - tiling.lead;
    const int bottom = top + (extent.row - 1) * Config::kRowStride +
                       (Config::kFilterHeight - 1) * Config::kRowDilation + 1;
    const Position corner = {first.image, share.in_channel, larger(top, 0), larger(left, 0)};
    const int rows = larger(smaller(bottom, call.in_height) - corner.row, 0);
    const int cols = smaller(left + tiling.in_cols, call.in_width) - corner.col;
    return {corner, top, left, rows, cols};
  }

  // The whole block calls this. It zeroes shared memory from the input's slots on.
  static SEPCONV_DEVICE void start_loading_input(const Call& call, const BoxTiling& tiling,
                                                 const Share& share, const Staged& staged) {
    for (int at = tiling.input.start + threadIdx.x * kVectorBytes; at < tiling.end;
         at += blockDim.x * kVectorBytes) {
      write_if(true, at, Bits<kVectorBytes>{});
    }
    __syncthreads();  // the padding is zero before the data goes between it
    Input(tiling.input, call.input<Value>(staged.corner).address, call.strides.input,
          {share.extent.image, share.in_channels, staged.height, staged.width},
          staged.corner.col - staged.left)
        .start_loading();
  }

  static SEPCONV_DEVICE Output output_box(const Call& call, const BoxTiling& tiling,
                                          const Share& share) {
    return {tiling.output, call.output<Value>(share.first).address, call.strides.output,
            share.extent, 0};
  }

  // The bytes from a slot's start to a patch's window, were that in the first staged row
  static SEPCONV_DEVICE int window_origin(const BoxTiling& tiling, Position patch) {
    return patch.image * tiling.input.image_pitch +
           patch.col * Config::kColStride * int(sizeof(Value));
  }

  static SEPCONV_DEVICE int output_offset(const BoxTiling& tiling, Position at) {
    return at.image * tiling.output.image_pitch + at.row * tiling.output.row_pitch +
           at.col * int(sizeof(Value));
  }
};

}  // namespace sepconv
