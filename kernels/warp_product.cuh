// One warp's share of a pointwise product, from operands in shared memory: kWarpTiles x 16 pixels
// by kGroupChannels output channels. Warpgroup products, mma.sync and CUDA cores all leave the sums
// in the same registers.
#pragma once

#include "product_shape.cuh"

namespace sepconv {

template <class Config>
class WarpProduct {
  using Shape = ProductShape<Config>;
  using Value = typename Config::Value;
  using Operand = Choose<sizeof(Value) == 2, Value, TensorFloat>;
  static constexpr int kTiles = Config::kWarpTiles, kColumns = Config::kGroupChannels;

 public:
  // A thread holds every eighth pixel of its warp's, and a quarter of its channels.
  static constexpr int kThreadPixels = 2 * kTiles, kThreadChannels = kColumns / 4;

  static SEPCONV_DEVICE int slot(int pixel) {
    return Shape::warp_slot() + Shape::lane() / 4 + 8 * pixel;
  }

  // Counted from the group's first channel
  static SEPCONV_DEVICE int first_channel() { return Shape::lane() % 4 * Shape::kRun; }

  // From a thread's first channel to its i-th
  static __device__ constexpr int channel_step(int i) {
    return i / Shape::kRun * 4 * Shape::kRun + i % Shape::kRun;
  }

  SEPCONV_DEVICE float& sum(int pixel, int i) {
    const int column = Shape::column_of(channel_step(i));
    return sums_[pixel / 2][column / 8 * 4 + pixel % 2 * 2 + i % 2];
  }

  SEPCONV_DEVICE void begin_with_biases() {
    constexpr int kVector = smaller(Shape::kRun, 4);
    const auto biases =
        Shared<float>{Shape::kBiases} + (Shape::channel_group() * kColumns + first_channel());
#pragma unroll
    for (int i = 0; i < kThreadChannels; i += kVector) {
      float values[kVector] = {};
      if constexpr (Config::kPointwiseBias)
        (biases + channel_step(i)).template load<kVector>(values);
#pragma unroll
      for (int j = 0; j < kVector * kThreadPixels; ++j) {
        sum(j / kVector, i + j % kVector) = values[j % kVector];
      }
    }
  }

  // Adds a chunk whose inputs end at `last_slot`. `meanwhile` runs once.
  template <class Meanwhile>
  SEPCONV_DEVICE void add(int inputs, int last_slot, int weights, Meanwhile meanwhile) {
    weights += Shape::channel_group() * kColumns * kSwizzledRowBytes;
    if constexpr (Config::kWarpgroups) {
      add_in_groups(inputs, last_slot, weights, meanwhile);
    } else {
      meanwhile();
      if constexpr (Config::kTensorCores) {
        add_in_warps(inputs, last_slot, weights);
      } else {
        add_on_cuda_cores(inputs, last_slot, weights);
      }
    }
  }

 private:
  static constexpr int kPitch = Shape::kInputPitch, kStepBytes = 4 * Shape::kStepWords;

  static SEPCONV_DEVICE void load_fragment(u32 (&words)[4], int inputs, int last_slot, int tile,
                                           int step) {
    const int lane = Shape::lane(), first = Shape::warp_slot() + tile * Shape::kTilePixels;
    if constexpr (!Config::kPlanarInputs) {
      const int row = smaller(first + lane % 16, last_slot) * kPitch;
      const int at = row + lane / 16 * kVectorBytes + step * kStepBytes;
      load_matrices(words, inputs + (Config::kBulkInputs ? swizzled(at) : at));
    } else if constexpr (Shape::kSize == 2) {
      const int channel = 16 * step + lane / 16 * 8 + lane % 8;
      load_transposed_matrices(words, inputs + channel * kPitch + (first + (lane & 8)) * 2);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int channel = 8 * step + lane % 4 + i / 2 * 4;
        words[i] = (Shared<u32>{inputs + channel * kPitch} + slot(2 * tile + i % 2)).load();
      }
    }
    if constexpr (Config::kTf32 && !Config::kBulkInputs) {
#pragma unroll
      for (u32& word : words) word = as_bits(round_to_tf32(as_float(word)));
    }
  }

  template <int kFirst = 0>
  static SEPCONV_DEVICE void multiply_columns(float* sums, const u32 (&fragment)[4], int weights,
                                              int step) {
    constexpr int kLeft = kColumns - kFirst, kWidth = kLeft >= 64 ? 64 : kLeft >= 32 ? 32 : 16;
    multiply_in_group<kWidth>(Operand{}, sums + kFirst / 2, fragment, weights,
                              kFirst * kSwizzledRowBytes + step * kStepBytes);
    if constexpr (kWidth < kLeft) multiply_columns<kFirst + kWidth>(sums, fragment, weights, step);
  }

  template <class Meanwhile>
  SEPCONV_DEVICE void add_in_groups(int inputs, int last_slot, int weights, Meanwhile meanwhile) {
    u32 fragments[Shape::kSteps * kTiles][4];
#pragma unroll
    for (int i = 0; i < Shape::kSteps * kTiles; ++i) {
      load_fragment(fragments[i], inputs, last_slot, i % kTiles, i / kTiles);
    }
    const auto hold_registers = [&] {
#pragma unroll
      for (auto& fragment : fragments) hold(fragment);
#pragma unroll
      for (auto& tile : sums_) hold(tile);
    };
    hold_registers();
    begin_group_products();
#pragma unroll
    for (int i = 0; i < Shape::kSteps * kTiles; ++i) {
      multiply_columns(sums_[i % kTiles], fragments[i], weights, i / kTiles);
    }
    close_group_products();
    meanwhile();
    finish_group_products();
    hold_registers();
  }

  SEPCONV_DEVICE void add_in_warps(int inputs, int last_slot, int weights) {
    const int lane = Shape::lane();
    const int my_row = (lane / 16 * 8 + lane % 8) * kSwizzledRowBytes + lane / 8 % 2 * kVectorBytes;
#pragma unroll
    for (int step = 0; step < Shape::kSteps; ++step) {
      u32 fragments[kTiles][4];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        load_fragment(fragments[tile], inputs, last_slot, tile, step);
      }
      const int rows = weights + swizzled(my_row + step * kStepBytes);
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        u32 b[4];
        load_matrices(b, rows + column * kSwizzledRowBytes);
#pragma unroll
        for (int i = 0; i < 2 * kTiles; ++i) {
          float* sums = &sums_[i / 2][column / 2 + i % 2 * 4];
          multiply_tiles(Operand{}, sums, fragments[i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
        }
      }
    }
  }

  SEPCONV_DEVICE void add_on_cuda_cores(int inputs, int last_slot, int weights) {
    constexpr int kLoadChannels = 4;
    const int my_rows = Shape::lane() % 4 * 2 * kSwizzledRowBytes;
#pragma unroll 1
    for (int first = 0; first < Shape::kChunkChannels; first += kLoadChannels) {
      float values[kThreadPixels][kLoadChannels];
#pragma unroll
      for (int pixel = 0; pixel < kThreadPixels; ++pixel) {
        if constexpr (Config::kPlanarInputs) {
#pragma unroll
          for (int k = 0; k < kLoadChannels; ++k) {
            values[pixel][k] = (Shared<Value>{inputs + (first + k) * kPitch} + slot(pixel)).load();
          }
        } else {
          const Shared<Value> row{inputs + smaller(slot(pixel), last_slot) * kPitch};
          (row + first).template load<kLoadChannels>(values[pixel]);
        }
#pragma unroll
        for (float& value : values[pixel]) value = pointwise_factor<Config>(value);
      }
#pragma unroll
      for (int i = 0; i < kThreadChannels; ++i) {
        const int at = swizzled(my_rows + i % 2 * kSwizzledRowBytes + first * Shape::kSize);
        float factors[kLoadChannels];
        Shared<Value>{weights + at + Shape::column_of(channel_step(i)) / 8 * Shape::kSwizzlePeriod}
            .template load<kLoadChannels>(factors);
#pragma unroll
        for (int j = 0; j < kLoadChannels * kThreadPixels; ++j) {
          const int k = j / kThreadPixels, pixel = j % kThreadPixels;
          sum(pixel, i) += factors[k] * values[pixel][k];
        }
      }
    }
  }

  float sums_[kTiles][kColumns / 2];
};

}  // namespace sepconv
