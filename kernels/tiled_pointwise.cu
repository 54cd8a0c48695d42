// The textbook tiled matrix product. A block owns a square of pixels by output channels and stages
// a square of inputs and one of weights at a time; a thread owns a few outputs. Shared-memory
// reads, a little over one for every multiply-add, are the limit.
#include "epilogue.cuh"

namespace sepconv {

template <class Config>
struct TiledPointwise {
  using Value = typename Config::Value;
  using Index = typename Config::Index;
  static constexpr int kMaxThreads = Config::kThreads, kMinBlocks = 1;
  static constexpr int kSide = Config::kSide;
  static constexpr int kPitch = kSide + 1;  // spreads a column over all banks
  static constexpr int kRowStep = kMaxThreads / kSide;
  static constexpr int kThreadOutputs = kSide / kRowStep;

  struct Tiling {
    Grid pixels;
    Divisor channel_tiles;
  };

  // The i-th cell a thread handles. Lanes run along the axis that is dense in global memory.
  struct Cell {
    int pixel, channel;
  };

  static SEPCONV_DEVICE Cell cell(int i) {
    const int fast = threadIdx.x % kSide, slow = threadIdx.x / kSide + i * kRowStep;
    return Config::kChannelsLast ? Cell{slow, fast} : Cell{fast, slow};
  }

  static SEPCONV_DEVICE void run(const Call& call, const Tiling& tiling) {
    const Shared<float> inputs{0};                          // [pixel][mid channel]
    const Shared<float> weights = inputs + kSide * kPitch;  // [out channel][mid channel]
    u32 pixel_tile = blockIdx.x;
    const int first_out_channel = tiling.channel_tiles.peel(pixel_tile) * kSide;

    Position pixels[kThreadOutputs];
    bool is_pixel[kThreadOutputs];
#pragma unroll
    for (int i = 0; i < kThreadOutputs; ++i) {
      const Index pixel = Index(pixel_tile) * kSide + cell(i).pixel;
      pixels[i] = tiling.pixels.template locate<false>(pixel);
      is_pixel[i] = pixel < Index(tiling.pixels.count);
    }

    float sums[kThreadOutputs] = {};
    for (int first = 0; first < call.mid_channels; first += kSide) {
      // Stage
#pragma unroll
      for (int i = 0; i < kThreadOutputs; ++i) {
        Position in = pixels[i];
        in.channel = first + cell(i).channel;
        const float value =
            call.input<Value>(in).load_or_zero(is_pixel[i] && in.channel < call.mid_channels);
        (inputs + cell(i).pixel * kPitch + cell(i).channel).store(pointwise_factor<Config>(value));

        const int row = threadIdx.x / kSide + i * kRowStep, col = threadIdx.x % kSide;
        const bool is_weight =
            first_out_channel + row < call.out_channels && first + col < call.mid_channels;
        const float weight = call.pointwise_weight<Value>(first_out_channel + row, first + col)
                                 .load_or_zero(is_weight);
        (weights + row * kPitch + col).store(pointwise_factor<Config>(weight));
      }
      __syncthreads();  // both squares are complete

      // Compute
#pragma unroll 8
      for (int k = 0; k < kSide; ++k) {
#pragma unroll
        for (int i = 0; i < kThreadOutputs; ++i) {
          sums[i] += (inputs + cell(i).pixel * kPitch + k).load() *
                     (weights + cell(i).channel * kPitch + k).load();
        }
      }
      __syncthreads();  // everyone has read them before they are replaced
    }

    // Store
#pragma unroll
    for (int i = 0; i < kThreadOutputs; ++i) {
      Position out = pixels[i];
      out.channel = first_out_channel + cell(i).channel;
      if (is_pixel[i] && out.channel < call.out_channels) {
        store_pointwise<Config>(call, out, sums[i]);
      }
    }
  }
};

}  // namespace sepconv
