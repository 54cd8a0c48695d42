// One warp's share of a pointwise product: kTiles x 16 output channels by 32 pixels, from operands
// in shared memory, on tensor cores or on CUDA cores. Both leave the sums in the same registers.
//
// Operands are 32-bit words of one channel or, for 16-bit types on tensor cores, two. Weights lie
// as [output channel][word] and inputs as [word][pixel].
#pragma once

#include "epilogue.cuh"

namespace sepconv {

template <class Config>
struct WarpProduct {
  using Value = typename Config::Value;
  static constexpr int kTiles = Config::kWarpTiles;
  static constexpr int kTileChannels = 16, kPixels = 32, kStepWords = 8;
  static constexpr int kWordChannels = Config::kTensorCores && sizeof(Value) == 2 ? 2 : 1;
  // A thread holds two runs of four neighbouring pixels, for every eighth channel.
  static constexpr int kRuns = 2, kRunPixels = 4, kThreadChannels = 2 * kTiles;
  // Row pitches are four words past a multiple of eight, which keeps every read conflict-free.
  static constexpr int kSkew = 4;
  static_assert(!Config::kTensorCores || Config::kTf32 || sizeof(Value) == 2);

  static SEPCONV_DEVICE int lane() { return threadIdx.x % kWarpSize; }
  static SEPCONV_DEVICE int channel(int i) { return 8 * i + lane() / 4; }
  static SEPCONV_DEVICE int first_pixel(int run) { return 16 * run + kRunPixels * (lane() % 4); }

  // Makes an operand word of kWordChannels values.
  static SEPCONV_DEVICE u32 word(const float* values) {
    if constexpr (kWordChannels == 2) {
      return pack_pair(Value{}, values[0], values[1]);
    } else {
      return as_bits(pointwise_factor<Config>(round_to<Value>(values[0])));
    }
  }

  SEPCONV_DEVICE float& sum(int i, int run, int pixel) {
    return fragments[i / 2][pixel][i % 2 * 2 + run];
  }

  template <int kWords, int kWeightPitch, int kInputPitch>
  SEPCONV_DEVICE void add(Shared<u32> weights, Shared<u32> inputs) {
    static_assert(kWords % kStepWords == 0);
    if constexpr (Config::kTensorCores) {
      add_on_tensor_cores<kWords, kWeightPitch, kInputPitch>(weights, inputs);
    } else {
      add_on_cuda_cores<kWords, kWeightPitch, kInputPitch>({weights.address}, {inputs.address});
    }
  }

  float fragments[kTiles][kRunPixels][4] = {};

 private:
  // Column c of the j-th product stands for pixel j of a run chosen by c. One vector load then
  // feeds four products, and each thread ends with neighbouring pixels that it can store as one.
  template <int kWords, int kWeightPitch, int kInputPitch>
  SEPCONV_DEVICE void add_on_tensor_cores(Shared<u32> weights, Shared<u32> inputs) {
    using Operand = Choose<sizeof(Value) == 2, Value, TensorFloat>;
    const int column = lane() / 4;
    weights = weights + lane() % 16 * kWeightPitch + lane() / 16 * 4;
    inputs = inputs + lane() % 4 * kInputPitch + column % 2 * 16 + column / 2 * kRunPixels;
#pragma unroll 2
    for (int word = 0; word < kWords; word += kStepWords) {
      u32 low[kRunPixels], high[kRunPixels];
      (inputs + word * kInputPitch).template load<kRunPixels>(low);
      (inputs + (word + 4) * kInputPitch).template load<kRunPixels>(high);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        u32 tile_weights[4];
        load_matrices(tile_weights, (weights + tile * kTileChannels * kWeightPitch + word).address);
#pragma unroll
        for (int j = 0; j < kRunPixels; ++j) {
          multiply_tiles(Operand{}, fragments[tile][j], tile_weights, low[j], high[j]);
        }
      }
    }
  }

  template <int kWords, int kWeightPitch, int kInputPitch>
  SEPCONV_DEVICE void add_on_cuda_cores(Shared<float> weights, Shared<float> inputs) {
    constexpr int kDepth = 2;  // channels per weight load; four would spill the widest tile
#pragma unroll 1
    for (int word = 0; word < kWords; word += kDepth) {
      float values[kDepth][kRuns * kRunPixels];
#pragma unroll
      for (int i = 0; i < kDepth * kRuns; ++i) {
        (inputs + (word + i / kRuns) * kInputPitch + first_pixel(i % kRuns))
            .template load<kRunPixels>(&values[i / kRuns][i % kRuns * kRunPixels]);
      }
#pragma unroll
      for (int i = 0; i < kThreadChannels; ++i) {
        float weight[kDepth];
        (weights + channel(i) * kWeightPitch + word).template load<kDepth>(weight);
#pragma unroll
        for (int k = 0; k < kDepth; ++k) {
#pragma unroll
          for (int j = 0; j < kRuns * kRunPixels; ++j) {
            sum(i, j / kRunPixels, j % kRunPixels) += weight[k] * values[k][j];
          }
        }
      }
    }
  }
};

}  // namespace sepconv
