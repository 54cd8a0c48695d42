// Adds the residual to a tile's sums, activates them and stores them. A thread holds runs of
// neighbouring channels, of every eighth pixel. That suits NHWC where the runs are whole vectors.
// Otherwise the outputs pass through shared memory, so that each store fills whole sectors.
#pragma once

#include "warp_product.cuh"

namespace sepconv {

template <class Config>
class ProductStore {
  using Shape = ProductShape<Config>;
  using Warp = WarpProduct<Config>;
  using Value = typename Config::Value;
  static constexpr int kVector = Config::kStoreVector, kBytes = kVector * Shape::kSize;

 public:
  // All threads that multiply call this. locate(slot) gives a Pixel.
  template <class Locate>
  static SEPCONV_DEVICE void run(const Call& call, int first_channel, Warp& warp, Locate locate) {
    first_channel += Shape::channel_group() * Config::kGroupChannels;
    if constexpr (!Config::kChannelsLast) {
      store_planes(call, first_channel, warp, locate);
    } else if constexpr (kBytes == kVectorBytes) {
      store_vectors(call, first_channel, warp, locate);
    } else {
      store_pixels(call, first_channel, warp, locate);
    }
  }

 private:
  // The outputs of one pixel, or of a vector of pixels. Channels are counted from `channel`.
  class Destination {
   public:
    SEPCONV_DEVICE Destination(const Call& call, Pixel pixel, int channel)
        : call_(call), channels_(pixel.is_output ? call.out_channels - channel : 0) {
      pixel.at.channel = channel;
      output_ = call.output<Value>(pixel.at).base();
      residual_ = Global<Value>{call.data.residual} + call.strides.residual.of(pixel.at);
    }

    SEPCONV_DEVICE int channels() const { return channels_; }

    SEPCONV_DEVICE char* address(int channel) const {
      return (output_ + channel * (Config::kChannelsLast ? 1 : call_.strides.output.channel))
          .address;
    }

    SEPCONV_DEVICE Bits<kBytes> finish(int channel, float (&sums)[kVector]) const {
      if constexpr (Config::kResidual) add_residual(channel, sums);
      return activate_and_pack<Config, Config::kPointwiseActivation, kVector>(sums);
    }

    SEPCONV_DEVICE void store(int channel, Bits<kBytes> bits) const {
      write_if(channel < channels_, address(channel), bits);
    }

   private:
    SEPCONV_DEVICE void add_residual(int channel, float (&sums)[kVector]) const {
      constexpr int kPiece = Config::kResidualVector;
      const Strides& strides = call_.strides.residual;
      const i64 along = kPiece > 1 ? 1 : Config::kChannelsLast ? strides.channel : strides.col;
      const i64 step = kPiece > 1 && Config::kChannelsLast ? 1 : strides.channel;
      float values[kVector];
#pragma unroll
      for (int i = 0; i < kVector; i += kPiece) {
        (residual_ + (channel * step + i * along))
            .template load_or_zero<kPiece>(channel < channels_, &values[i]);
      }
#pragma unroll
      for (int i = 0; i < kVector; ++i) sums[i] += values[i];
    }

    const Call& call_;
    Global<Value> output_, residual_;
    int channels_;
  };

  template <class Locate>
  static SEPCONV_DEVICE Destination of_pixel(const Call& call, int first_channel, int pixel,
                                             Locate locate) {
    return {call, locate(pinned(Warp::slot(pixel))), first_channel + Warp::first_channel()};
  }

  // The vector that starts at a thread's i-th channel
  static SEPCONV_DEVICE Bits<kBytes> finish(const Destination& to, Warp& warp, int pixel, int i) {
    float sums[kVector];
#pragma unroll
    for (int j = 0; j < kVector; ++j) sums[j] = warp.sum(pixel, i + j);
    return to.finish(Warp::channel_step(i), sums);
  }

  template <class Locate>
  static SEPCONV_DEVICE void store_vectors(const Call& call, int first_channel, Warp& warp,
                                           Locate locate) {
#pragma unroll
    for (int pixel = 0; pixel < Warp::kThreadPixels; ++pixel) {
      const Destination to = of_pixel(call, first_channel, pixel, locate);
#pragma unroll
      for (int i = 0; i < Warp::kThreadChannels; i += kVector) {
        to.store(Warp::channel_step(i), finish(to, warp, pixel, i));
      }
    }
  }

  // Each warp has a row of shared memory for each of eight pixels: a line of its outputs, then a
  // trailer with its address and its number of channels.
  template <class Locate>
  static SEPCONV_DEVICE void store_pixels(const Call& call, int first_channel, Warp& warp,
                                          Locate locate) {
    constexpr int kLineBytes = 128, kPitch = kLineBytes + kVectorBytes, kRows = 8;
    constexpr int kLineChannels = kLineBytes / Shape::kSize, kPieces = kLineBytes / kBytes;
    static_assert(Config::kOutputBytes == Shape::kThreads / kWarpSize * kRows * kPitch);
    const int lane = Shape::lane();
    const int rows = Shape::kOutputs + Shape::thread() / kWarpSize * kRows * kPitch;
    const int my_row = rows + lane / 4 * kPitch;

#pragma unroll
    for (int pixel = 0; pixel < Warp::kThreadPixels; ++pixel) {
      const Destination to = of_pixel(call, first_channel, pixel, locate);
      const u64 address = u64(to.address(0));
      write_if(lane % 4 == 0, my_row + kLineBytes,
               Bits<16>{{u32(address), u32(address >> 32), u32(to.channels()), 0}});
#pragma unroll
      for (int first = 0; first < Config::kGroupChannels; first += kLineChannels) {
        const int end = smaller(first + kLineChannels, int(Config::kGroupChannels));
#pragma unroll
        for (int i = first / 4; i < end / 4; i += kVector) {
          const int place = Warp::first_channel() + Warp::channel_step(i) - first;
          write_if(true, my_row + place * Shape::kSize, finish(to, warp, pixel, i));
        }
        __syncwarp();  // the rows are complete
#pragma unroll
        for (u32 round = 0; round < kRows * kPieces; round += kWarpSize) {
          const int row = rows + (round + lane) / kPieces * kPitch;
          const int piece = (round + lane) % kPieces;
          const Bits<16> trailer = read<16>(row + kLineBytes);
          const Global<Value> output{(char*)(trailer.word[0] | u64(trailer.word[1]) << 32)};
          const int channel = first + piece * kVector;
          const bool wanted = channel < smaller(int(trailer.word[2]), end);
          write_if(wanted, (output + channel).address,
                   read_or_zero<kBytes>(channel < end, row + piece * kBytes));
        }
        __syncwarp();  // the rows have been read
      }
    }
  }

  // A team turns a slice of its channels at a time into rows of pixels. It is all threads with the
  // same channels, but a single group in a relay, whose groups must not wait for each other.
  template <class Locate>
  static SEPCONV_DEVICE void store_planes(const Call& call, int first_channel, Warp& warp,
                                          Locate locate) {
    constexpr int kThreads = Shape::kIsRelay ? Shape::kGroupThreads : Shape::kPixelThreads;
    constexpr int kPixels = kThreads / kWarpSize * Shape::kWarpPixels, kPitch = kPixels + 4;
    constexpr int kSlice = 16, kLanes = kPixels / kVector, kStep = kThreads / kLanes;
    static_assert(Config::kOutputBytes ==
                  Shape::kThreads / kThreads * kSlice * kPitch * sizeof(float));
    static_assert(kSlice % kStep == 0 && Config::kGroupChannels % kSlice == 0);
    const u32 team = Shape::thread() / kThreads, thread = pinned(Shape::thread()) % kThreads;
    const auto sync_team = [&] {
      if constexpr (Shape::kIsRelay) {
        sync_threads<kThreads>(Shape::kGroupBarriers + team);
      } else {
        __syncthreads();
      }
    };
    const int first_slot = team % (Shape::kPixels / kPixels) * kPixels;
    const int slot = thread % kLanes * kVector, channel = thread / kLanes;
    const Destination to(call, locate(first_slot + slot), first_channel + channel);
    const auto slice = Shared<float>{Shape::kOutputs} + team * kSlice * kPitch;
    const auto written = slice + (Warp::first_channel() * kPitch + Warp::slot(0) - first_slot);
    const auto fetched = slice + (channel * kPitch + slot);
    char* address = to.address(0);

#pragma unroll
    for (int first = 0; first < Config::kGroupChannels; first += kSlice) {
      if (first > 0 || Shape::kIsRelay) sync_team();  // the previous slice has been read
#pragma unroll
      for (int j = 0; j < kSlice / 4 * Warp::kThreadPixels; ++j) {
        const int i = j / Warp::kThreadPixels, pixel = j % Warp::kThreadPixels;
        (written + (Warp::channel_step(i) * kPitch + 8 * pixel))
            .store(warp.sum(pixel, first / 4 + i));
      }
      sync_team();  // the slice is complete
#pragma unroll
      for (int i = 0; i < kSlice; i += kStep) {
        float sums[kVector];
        (fetched + i * kPitch).template load<kVector>(sums);
        write_if(first + i < to.channels(), address, to.finish(first + i, sums));
        address = opaque(address + call.strides.output.channel * (kStep * Shape::kSize));
      }
    }
  }
};

}  // namespace sepconv
