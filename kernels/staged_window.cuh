// What the depthwise stage of a fused block needs for one chunk of channels, in shared memory: the
// taps, the biases, and the window of inputs under the tile with its padding as zeros. The window
// keeps the input's layout. Channels past the last are zeros throughout.
#pragma once

#include "patch.cuh"
#include "product_shape.cuh"
#include "strip.cuh"

namespace sepconv {

struct WindowLayout {
  Grid strips;
  int rows, cols;
  int image_pitch, channel_pitch, row_pitch;  // in elements
  int bytes;
};

template <class Config>
class StagedWindow {
  using Shape = ProductShape<Config>;
  using Value = typename Config::Value;

 public:
  SEPCONV_DEVICE StagedWindow(const Call& call, const WindowLayout& layout, int stage)
      : call_(call), layout_(layout), stage_(stage) {}

  // `corner` is the tile's first output, in the chunk's first channel.
  SEPCONV_DEVICE void start_bulk_copy(int counter, const TensorMap& map, Position corner) const {
    const Position at = first_input(corner);
    if constexpr (Config::kPlanarWindow) {
      copy_box_async(counter, inputs().address, layout_.bytes, map,
                     {at.col, at.channel, at.row, at.image});
    } else {
      copy_box_async(counter, inputs().address, layout_.bytes, map,
                     {at.channel, at.col, at.row, at.image});
    }
  }

  // All that is not copied in bulk. `images` are left in the batch.
  SEPCONV_DEVICE void start_copy(Position corner, int images) const {
    const int strips = Config::kBulkSource ? 0 : layout_.strips.count;
#pragma unroll 1
    for (int strip = Shape::copy_thread(); strip < strips; strip += Shape::kCopyThreads) {
      if constexpr (Config::kPlanarWindow) {
        copy_channels(first_input(corner), images, strip);
      } else {
        copy_rows(first_input(corner), images, strip);
      }
    }
    copy_filters(corner.channel);
  }

  // Places are counted from the tile's corner.
  SEPCONV_DEVICE auto plane(int image, int channel) const {
    const int channel_pitch = Config::kPlanarWindow ? layout_.channel_pitch : 1;
    const int offset = image * layout_.image_pitch + channel * channel_pitch + Config::kCopyLead;
    return Plane<Shared<Value>, true>{inputs() + offset, layout_.row_pitch, kColPitch, layout_.rows,
                                      layout_.cols};
  }

  // A thread's channels start on a whole word, so that it can read its taps in pairs.
  SEPCONV_DEVICE float tap(int channel, int lane, int row, int col) const {
    constexpr int kLanes = Config::kPatchLanes;
    const u32 index = lane * kTaps + row * Config::kFilterWidth + col;
    float pair[kLanes];
    (taps() + channel * kTaps + index / kLanes * kLanes).template load<kLanes>(pair);
    return index % kLanes ? pair[kLanes - 1] : pair[0];
  }

  SEPCONV_DEVICE void load_biases(int channel, float* values) const {
    (biases() + channel).template load<Config::kPatchLanes>(values);
  }

 private:
  static constexpr int kChannels = Shape::kChunkChannels, kSize = Shape::kSize;
  static constexpr int kTaps = Config::kFilterHeight * Config::kFilterWidth;
  static constexpr int kVector = Config::kCopyVector, kBytes = kVector * kSize;
  static constexpr int kColPitch = Config::kPlanarWindow ? 1 : kChannels;

  SEPCONV_DEVICE Shared<Value> biases() const { return {stage_}; }
  SEPCONV_DEVICE Shared<Value> taps() const { return biases() + kChannels; }
  SEPCONV_DEVICE Shared<Value> inputs() const {
    constexpr int kAlignment = 128;  // of a bulk copy
    return {stage_ + ceil_div(kChannels * (1 + kTaps) * kSize, kAlignment) * kAlignment};
  }

  SEPCONV_DEVICE Position first_input(Position output) const {
    return {output.image, output.channel, output.row * Config::kRowStride - call_.pad_top,
            output.col * Config::kColStride - call_.pad_left - Config::kCopyLead};
  }

  // NHWC: a vector of channels, down one column
  SEPCONV_DEVICE void copy_rows(Position corner, int images, u32 index) const {
    constexpr int kPieces = kChannels / kVector;
    const int channel = index % kPieces * kVector;
    u32 image = index / kPieces;
    const int col = layout_.strips.cols.peel(image);
    Position at = {corner.image + int(image), corner.channel + channel, corner.row,
                   corner.col + col};
    const bool inside =
        (image < images) & (at.channel < call_.mid_channels) & within(at.col, call_.in_width);
    if constexpr (Config::kHasMultiplier) at.channel = call_.source_channel(at.channel);
    const Strip strip = {
        (inputs() + (image * layout_.image_pitch + col * kChannels + channel)).address,
        layout_.row_pitch * kSize,
        call_.input<Value>(at).address,
        call_.strides.input.row * kSize,
        -at.row,
        inside ? call_.in_height : 0};
    strip.start<kBytes, (kBytes > 2 ? 4 : 8)>(layout_.rows);
  }

  // NCHW: a vector of columns, through several channels
  SEPCONV_DEVICE void copy_channels(Position corner, int images, u32 index) const {
    constexpr int kCount = Config::kStripChannels;
    const Position place = layout_.strips.template locate<false>(index);
    const int channel = place.channel * kCount, col = place.col * kVector;
    Position at = {corner.image + place.image, corner.channel + channel, corner.row + place.row,
                   corner.col + col};
    const bool inside =
        (place.image < images) & within(at.row, call_.in_height) & within(at.col, call_.in_width);
    const int channels = inside ? larger(call_.mid_channels - at.channel, 0) : 0;
    if constexpr (Config::kHasMultiplier) at.channel = call_.source_channel(at.channel);
    const int offset = place.image * layout_.image_pitch + channel * layout_.channel_pitch +
                       place.row * layout_.row_pitch + col;
    const Strip strip = {(inputs() + offset).address,
                         layout_.channel_pitch * kSize,
                         call_.input<Value>(at).address,
                         call_.strides.input.channel * kSize,
                         0,
                         channels};
    strip.start<kBytes, kCount>(kCount);
  }

  SEPCONV_DEVICE void copy_filters(int first_channel) const {
    const int channels = smaller(call_.mid_channels - first_channel, kChannels);
    copy_values<kChannels * kTaps, Config::kTapVector>(taps(), channels * kTaps, [&](u32 index) {
      if constexpr (Config::kTapVector > 1) {
        return Global<Value>{call_.data.depthwise_weight} + (i64(first_channel) * kTaps + index);
      } else {
        const u32 tap = index % kTaps;
        return call_.tap_address<Config>(first_channel + index / kTaps, tap / Config::kFilterWidth,
                                         tap % Config::kFilterWidth);
      }
    });
    if constexpr (Config::kDepthwiseBias) {
      copy_values<kChannels, Config::kBiasVector>(biases(), channels, [&](int index) {
        const i64 step = Config::kBiasVector > 1 ? 1 : call_.strides.depthwise_bias;
        return Global<Value>{call_.data.depthwise_bias} + (first_channel + index) * step;
      });
    }
  }

  // Where threads copy the inputs, this counts from the last thread, which has the fewest strips.
  template <int kCount, int kPiece, class Locate>
  static SEPCONV_DEVICE void copy_values(Shared<Value> staged, int count_inside, Locate locate) {
    const u32 thread =
        Config::kBulkSource ? Shape::copy_thread() : Shape::kCopyThreads - 1 - Shape::copy_thread();
    share_out<kCount / kPiece, Shape::kCopyThreads>(thread, [&](u32 i) {
      const int index = i * kPiece;
      const Strip strip = {(staged + index).address, 0, locate(index).address, 0, 0,
                           index < count_inside};
      strip.start<kPiece * kSize, 1>(1);
    });
  }

  const Call& call_;
  const WindowLayout& layout_;
  int stage_;
};

}  // namespace sepconv
