// Any nn.Conv2d, with its geometry, layout and bias known only at launch. An exported file cannot
// compile for each layer, so these serve whatever its tuned kernel was not built for. Both read the
// weight and the bias from a Call's pointwise places, which have a stride for every axis.
#pragma once

#include "epilogue.cuh"

namespace sepconv {

struct FilterAxis {
  int taps, stride, dilation;
};

template <class Value>
struct GeneralLayer {
  static SEPCONV_DEVICE Sum<Value> weight(const Call& call, Position at, bool wanted = true) {
    const Global<Value> weights{call.data.pointwise_weight};
    return (weights + call.strides.pointwise_weight.of(at)).load_or_zero(wanted);
  }

  static SEPCONV_DEVICE Sum<Value> bias(const Call& call, int channel) {
    const Global<Value> biases{call.data.pointwise_bias};
    return (biases + channel * call.strides.pointwise_bias).load_or_zero(biases.address != nullptr);
  }

  template <bool kChannelsLast>
  static SEPCONV_DEVICE Position locate(const Grid& grid, i64 index) {
    return index >> 31 ? grid.locate<kChannelsLast>(u64(index))
                       : grid.locate<kChannelsLast>(u32(index));
  }
};

// A thread owns a strip of one output column and loads each tap once for all of it. Inputs come
// from the L1 cache, and a load for every multiply-add is the limit.
template <class Value>
struct GeneralDepthwise {
  using Layer = GeneralLayer<Value>;
  static constexpr int kMaxThreads = 128, kMinBlocks = 1, kStripRows = 8;

  struct Tiling {
    Grid strips;
    FilterAxis rows, cols;
  };

  static SEPCONV_DEVICE void run(const Call& call, const Tiling& tiling) {
    const i64 index = i64(blockIdx.x) * kMaxThreads + threadIdx.x;
    if (index >= tiling.strips.count) return;
    Position out = call.strides.output.channel == 1
                       ? Layer::template locate<true>(tiling.strips, index)
                       : Layer::template locate<false>(tiling.strips, index);
    out.row *= kStripRows;
    const int rows = smaller(kStripRows, call.out_height - out.row);
    const int source = call.source_channel(out.channel);

    // Compute
    Sum<Value> sums[kStripRows] = {};
    for (int tap_row = 0; tap_row < tiling.rows.taps; ++tap_row) {
      Global<Value> lines[kStripRows];
      bool has_line[kStripRows];
#pragma unroll
      for (int i = 0; i < kStripRows; ++i) {
        const int row = (out.row + smaller(i, rows - 1)) * tiling.rows.stride +
                        tap_row * tiling.rows.dilation - call.pad_top;
        lines[i] = call.input<Value>({out.image, source, row, 0});
        has_line[i] = within(row, call.in_height);
      }
      for (int tap_col = 0; tap_col < tiling.cols.taps; ++tap_col) {
        const int col =
            out.col * tiling.cols.stride + tap_col * tiling.cols.dilation - call.pad_left;
        const bool has_col = within(col, call.in_width);
        const auto tap = Layer::weight(call, {out.channel, 0, tap_row, tap_col});
#pragma unroll
        for (int i = 0; i < kStripRows; ++i) {
          sums[i] +=
              (lines[i] + col * call.strides.input.col).load_or_zero(has_line[i] & has_col) * tap;
        }
      }
    }

    // Store
    const auto bias = Layer::bias(call, out.channel);
#pragma unroll
    for (int i = 0; i < kStripRows; ++i) {
      const auto result = sums[i] + bias;
      (call.output<Value>(out) + i * call.strides.output.row).template store<1>(&result, i < rows);
    }
  }
};

// A block owns a run of pixels by a few output channels of one group, and a thread all of these
// channels in a few pixels. The weights are staged, one tap and one chunk of input channels at a
// time. Arithmetic is the limit in NCHW, and scattered accesses are in NHWC.
template <class Value, bool kRoundsFactors = false>
struct GeneralProduct {
  using Layer = GeneralLayer<Value>;
  using Real = Sum<Value>;
  static constexpr bool kTf32 = kRoundsFactors;
  static constexpr int kMaxThreads = 128, kMinBlocks = 1;
  static constexpr int kThreadPixels = sizeof(Real) == 8 ? 2 : 4;  // whose sums take 64 registers
  static constexpr int kPixels = kThreadPixels * kMaxThreads;
  static constexpr int kChannels = 16, kChunk = 64, kVector = kVectorBytes / sizeof(Real);
  static constexpr int kSharedBytes = kChunk * kChannels * sizeof(Real);

  struct Tiling {
    Grid pixels;
    FilterAxis rows, cols;
    Divisor channel_tiles, groups;  // tiles are counted within a group
    int group_inputs, group_outputs;
  };

  static SEPCONV_DEVICE void run(const Call& call, const Tiling& tiling) {
    // This block's share
    u32 pixel_tile = blockIdx.x;
    const int tile_start = tiling.channel_tiles.peel(pixel_tile) * kChannels;
    const int group = tiling.groups.peel(pixel_tile);
    const int first_output = group * tiling.group_outputs + tile_start;
    const int outputs = smaller(kChannels, tiling.group_outputs - tile_start);
    Position pixels[kThreadPixels];
    bool is_pixel[kThreadPixels];
#pragma unroll
    for (int i = 0; i < kThreadPixels; ++i) {
      const i64 index = i64(pixel_tile) * kPixels + i * kMaxThreads + threadIdx.x;
      is_pixel[i] = index < tiling.pixels.count;
      pixels[i] = Layer::template locate<false>(tiling.pixels, is_pixel[i] ? index : 0);
    }

    // Compute
    Real sums[kThreadPixels][kChannels] = {};
    for (int tap_row = 0; tap_row < tiling.rows.taps; ++tap_row) {
      for (int tap_col = 0; tap_col < tiling.cols.taps; ++tap_col) {
        Global<Value> inputs[kThreadPixels];
        bool inside[kThreadPixels];
#pragma unroll
        for (int i = 0; i < kThreadPixels; ++i) {
          const Position in = {
              pixels[i].image, group * tiling.group_inputs,
              pixels[i].row * tiling.rows.stride + tap_row * tiling.rows.dilation - call.pad_top,
              pixels[i].col * tiling.cols.stride + tap_col * tiling.cols.dilation - call.pad_left};
          inputs[i] = call.input<Value>(in);
          inside[i] = within(in.row, call.in_height) & within(in.col, call.in_width);
        }
        for (int first = 0; first < tiling.group_inputs; first += kChunk) {
          const int count = smaller(kChunk, tiling.group_inputs - first);
          stage(call, {first_output, first, tap_row, tap_col}, outputs, count);
          __syncthreads();  // the weights are complete
#pragma unroll 4
          for (int channel = 0; channel < count; ++channel) {
            add_channel(sums, inputs, inside, channel);
#pragma unroll
            for (auto& input : inputs) input = input + call.strides.input.channel;
          }
          __syncthreads();  // everyone has read them before they are replaced
        }
      }
    }

    // Store
#pragma unroll
    for (int j = 0; j < kChannels; ++j) {
      if (j >= outputs) return;
      const Real bias = Layer::bias(call, first_output + j);
#pragma unroll
      for (int i = 0; i < kThreadPixels; ++i) {
        const Real result = sums[i][j] + bias;
        call.output<Value>({pixels[i].image, first_output + j, pixels[i].row, pixels[i].col})
            .template store<1>(&result, is_pixel[i]);
      }
    }
  }

 private:
  // Shared memory holds [input channel][output channel].
  static SEPCONV_DEVICE void stage(const Call& call, Position first, int outputs, int inputs) {
    for (int i = threadIdx.x; i < inputs * kChannels; i += kMaxThreads) {
      const int output = i % kChannels, input = i / kChannels;
      const Position at = {first.image + output, first.channel + input, first.row, first.col};
      const Real weight = Layer::weight(call, at, output < outputs);
      (Shared<Real>{0} + i).store(pointwise_factor<GeneralProduct>(weight));
    }
  }

  static SEPCONV_DEVICE void add_channel(Real (&sums)[kThreadPixels][kChannels],
                                         const Global<Value>* inputs, const bool* inside,
                                         int channel) {
    Real weights[kChannels];
#pragma unroll
    for (int j = 0; j < kChannels; j += kVector) {
      (Shared<Real>{0} + (channel * kChannels + j)).template load<kVector>(&weights[j]);
    }
#pragma unroll
    for (int i = 0; i < kThreadPixels; ++i) {
      const Real value = pointwise_factor<GeneralProduct>(inputs[i].load_or_zero(inside[i]));
#pragma unroll
      for (int j = 0; j < kChannels; ++j) sums[i][j] += value * weights[j];
    }
  }
};

}  // namespace sepconv
