// Brings a block's pointwise weights and biases to shared memory, straight from the caller's
// tensors. Channels past the last are zeros in both factors, so that they cannot make a NaN.
#pragma once

#include "product_shape.cuh"
#include "strip.cuh"

namespace sepconv {

template <class Config>
class ProductWeights {
  using Shape = ProductShape<Config>;
  using Value = typename Config::Value;

 public:
  static SEPCONV_DEVICE void stage_biases(const Call& call, int first_channel) {
    if constexpr (Config::kPointwiseBias) {
      share_out<Shape::kChannels, Shape::kThreads>(Shape::thread(), [&](int i) {
        const int channel = smaller(first_channel + i, call.out_channels - 1);
        (Shared<float>{Shape::kBiases} + i).store(pointwise_epilogue<Config>(call, channel).bias);
      });
    }
  }

  static SEPCONV_DEVICE void start_bulk_copy(int counter, const TensorMap& map, int first_channel,
                                             int chunk, int buffer) {
#pragma unroll
    for (int group = 0; group < Config::kChannelGroups; ++group) {
      constexpr int kRowsInStep = Shape::kRun > 2 ? Shape::kRun : 1;  // of the map's third axis
      const int step = u32(first_channel + group * Config::kGroupChannels) / kRowsInStep;
      const int corner[] = {chunk * Shape::kChunkChannels, 0, step, 0};
      if constexpr (Config::kPairedBlocks == 1) {
        copy_box_async(counter, buffer + group * kGroupBytes, kGroupBytes, map, corner);
      } else {
        const u32 sender = chunk % 2;  // the blocks take turns
        share_box_async(sender, counter, buffer + group * kGroupBytes, kGroupBytes, map, corner);
      }
    }
  }

  static SEPCONV_DEVICE void start_copy(const Call& call, int first_channel, int chunk,
                                        int buffer) {
    for_each_strip(buffer, [&](int row, int piece, int shared, int count) {
      const int out_channel = first_channel + row;
      const int channel = chunk * Shape::kChunkChannels + piece * Config::kWeightVector;
      const u32 rows_left =
          channel < call.mid_channels ? larger(call.out_channels - out_channel, 0) : 0;
      const Strip strip = {shared,
                           kStripStep,
                           call.pointwise_weight<Value>(out_channel, channel).address,
                           call.strides.pointwise_weight.image * (kPeriod * Shape::kSize),
                           0,
                           int((rows_left + kPeriod - 1) / kPeriod)};
      strip.start<kPieceBytes, smaller(kMostPieces, 8)>(count);
    });
  }

  // For the chunk that has just arrived. Each thread rounds what it copied, which needs no barrier.
  static SEPCONV_DEVICE void prepare(int buffer) {
    if constexpr (Config::kTf32) {
      for_each_strip(buffer, [&](int, int, int shared, int count) {
#pragma unroll 4
        for (int i = 0; i < count; ++i) {
          const Shared<float> piece{shared + i * kStripStep};
          float values[Config::kWeightVector];
          piece.load<Config::kWeightVector>(values);
#pragma unroll
          for (float& value : values) value = round_to_tf32(value);
          piece.store<Config::kWeightVector>(values);
        }
      });
    }
    if constexpr (Config::kWarpgroups) publish_to_group_products();
  }

 private:
  static constexpr int kPieceBytes = Config::kWeightVector * Shape::kSize;
  static constexpr int kRowPieces = Shape::kChunkBytes / kPieceBytes;
  static constexpr int kGroupBytes = Config::kGroupChannels * kSwizzledRowBytes;
  // Both shuffles, of rows and of their vectors, repeat after 32 channels.
  static constexpr int kPeriod = 32 * larger(Shape::kPixelThreads / (32 * kRowPieces), 1);
  static constexpr int kStripStep = Shape::column_of(kPeriod) * kSwizzledRowBytes;
  static constexpr int kMostPieces = ceil_div(Config::kGroupChannels, kPeriod);

  // The threads of a group of channels copy its weights.
  template <class Visit>
  static SEPCONV_DEVICE void for_each_strip(int buffer, Visit visit) {
    constexpr int kStrips = smaller(kPeriod, Config::kGroupChannels) * kRowPieces;
    constexpr int kLongStrips = Config::kGroupChannels % kPeriod;
    const int group = Shape::channel_group();
    share_out<kStrips, Shape::kPixelThreads>(
        Shape::thread() % Shape::kPixelThreads, [&](u32 strip) {
          const int row = strip / kRowPieces, piece = strip % kRowPieces;
          const int at = swizzled(Shape::column_of(row) * kSwizzledRowBytes + piece * kPieceBytes);
          visit(group * Config::kGroupChannels + row, piece, buffer + group * kGroupBytes + at,
                kMostPieces - (kLongStrips != 0 && row >= kLongStrips));
        });
  }
};

}  // namespace sepconv
