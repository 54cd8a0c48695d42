// A pointwise layer: the product of product.cuh, with its input copied as it lies. A tile is a run
// of pixels that may cross rows and images, so small planes waste no threads. Memory bandwidth is
// the limit for narrow layers; on CUDA cores, and for wide layers, arithmetic is.
#include "product.cuh"

namespace sepconv {

template <class Config>
class CopiedInput {
  using Shape = ProductShape<Config>;
  using Value = typename Config::Value;
  using Index = typename Config::Index;

 public:
  using Tiling = Grid;  // of pixels
  static constexpr bool kComputes = false;
  static constexpr bool kCopiesInBackground = Config::kCopyVector * Shape::kSize > 2;

  SEPCONV_DEVICE CopiedInput(const Call& call, const Grid& pixels) : call_(call), pixels_(pixels) {}

  SEPCONV_DEVICE void start_bulk_copy(int counter, const TensorMap& map, Index tile, int chunk,
                                      int stage) const {
    copy_box_async(counter, stage, Shape::kPixels * Shape::kInputPitch, map,
                   {chunk * Shape::kChunkChannels, int(tile * Shape::kPixels), 0, 0});
  }

  SEPCONV_DEVICE void start_copy(Index tile, int chunk, int stage) const {
    if constexpr (Config::kPlanarInputs) {
      copy_planes(tile, chunk * Shape::kChunkChannels, stage);
    } else if constexpr (!Config::kBulkSource) {
      copy_pixels(tile, chunk * Shape::kChunkChannels, stage);
    }
  }

  SEPCONV_DEVICE int last_slot() const { return Shape::kPixels - 1; }

  SEPCONV_DEVICE auto locator(Index tile) const {
    return [=, &pixels = pixels_](int slot) {
      const Index index = tile * Shape::kPixels + slot;
      return Pixel{locate_pixel(pixels, index), index < Index(pixels.count)};
    };
  }

 private:
  static constexpr int kVector = Config::kCopyVector, kBytes = kVector * Shape::kSize;

  // A thread keeps to one vector of channels. Only evenly spaced pixels can share a strip.
  SEPCONV_DEVICE void copy_pixels(Index tile, int first_channel, int stage) const {
    constexpr int kPieces = Shape::kChunkChannels / kVector;
    constexpr int kStep =
        Config::kEvenPixels
            ? common_divisor(Shape::kPixels, power_of_two_at_most(Shape::kCopyThreads / kPieces))
            : Shape::kPixels;
    share_out<kStep * kPieces, Shape::kCopyThreads>(Shape::copy_thread(), [&](u32 item) {
      const int slot = item / kPieces, piece = item % kPieces;
      const int channel = first_channel + piece * kVector;
      const Index first = smaller(tile * Shape::kPixels, Index(pixels_.count));
      const int pixels = smaller(Index(pixels_.count) - first, Index(Shape::kPixels));
      const i64 pitch = call_.strides.input.col;
      const i64 offset = Config::kEvenPixels ? i64(first + slot) * pitch
                                             : call_.strides.input.of(locator(tile)(slot).at);
      const Strip strip = {
          stage + slot * Shape::kInputPitch + piece * kBytes,
          kStep * Shape::kInputPitch,
          (Global<Value>{call_.data.input} + (offset + channel)).address,
          pitch * (kStep * Shape::kSize),
          0,
          channel < call_.mid_channels ? int(u32(pixels - slot + kStep - 1) / kStep) : 0};
      strip.start<kBytes, smaller(Shape::kPixels / kStep, 16)>(Shape::kPixels / kStep);
    });
  }

  // A thread keeps to one vector of pixels.
  SEPCONV_DEVICE void copy_planes(Index tile, int first_channel, int stage) const {
    constexpr int kPieces = Shape::kPixels / kVector;
    constexpr int kStep =
        common_divisor(Shape::kChunkChannels, power_of_two_at_most(Shape::kCopyThreads / kPieces));
    constexpr int kCount = Shape::kChunkChannels / kStep;
    share_out<kStep * kPieces, Shape::kCopyThreads>(Shape::copy_thread(), [&](u32 item) {
      const int channel = item / kPieces, piece = item % kPieces;
      Pixel pixel = locator(tile)(piece * kVector);
      pixel.at.channel = first_channel + channel;
      const int channels = call_.mid_channels - pixel.at.channel;
      const Strip strip = {stage + channel * Shape::kInputPitch + piece * kBytes,
                           kStep * Shape::kInputPitch,
                           call_.input<Value>(pixel.at).address,
                           call_.strides.input.channel * (kStep * Shape::kSize),
                           0,
                           pixel.is_output ? int(u32(channels + kStep - 1) / kStep) : 0};
      strip.start<kBytes, Shape::kIsRelay ? kCount : smaller(kCount, 16)>(kCount);
    });
  }

  const Call& call_;
  const Grid& pixels_;
};

template <class Config>
using Pointwise = ProductOf<Config, CopiedInput<Config>>;

}  // namespace sepconv
