// What a launch is told at run time. sepconv/arguments.py packs these structures.
#pragma once

#include "memory.cuh"

namespace sepconv {

template <class Number>
__device__ constexpr Number smaller(Number a, Number b) {
  return a < b ? a : b;
}

template <class Number>
__device__ constexpr Number larger(Number a, Number b) {
  return a < b ? b : a;
}

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

__device__ constexpr int common_divisor(int a, int b) {
  return b == 0 ? a : common_divisor(b, a % b);
}

// The largest power of two that is at most `number`, or 1
__device__ constexpr int power_of_two_at_most(int number) {
  return number < 2 ? 1 : 2 * power_of_two_at_most(number / 2);
}

SEPCONV_DEVICE bool within(int index, int size) { return u32(index) < u32(size); }

// Division by a number known only at launch: a multiplication for dividends below 2^31.
struct Divisor {
  u32 value, magic, shift;

  SEPCONV_DEVICE u32 divide(u32 dividend) const {
    return (u32(u64(dividend) * magic >> 32) + dividend) >> shift;
  }

  SEPCONV_DEVICE u64 divide(u64 dividend) const { return dividend / value; }

  // Takes the fastest-moving coordinate off a flat index.
  template <class Index>
  SEPCONV_DEVICE int peel(Index& index) const {
    const Index quotient = divide(index);
    const int remainder = int(index - quotient * value);
    index = quotient;
    return remainder;
  }
};

struct Position {
  int image, channel, row, col;
};

SEPCONV_DEVICE Position moved(Position from, Position by) {
  return {from.image + by.image, from.channel + by.channel, from.row + by.row, from.col + by.col};
}

// In elements. A weight's `image` axis is its output channel.
struct Strides {
  i64 image, channel, row, col;

  SEPCONV_DEVICE i64 of(Position at) const {
    return at.image * image + at.channel * channel + at.row * row + at.col * col;
  }
};

// A box of work items, numbered in the order of the output's layout.
struct Grid {
  i64 count;
  Divisor channels, rows, cols;

  template <bool kChannelsLast, class Index>
  SEPCONV_DEVICE Position locate(Index index) const {
    Position at;
    if constexpr (kChannelsLast) at.channel = channels.peel(index);
    at.col = cols.peel(index);
    at.row = rows.peel(index);
    if constexpr (!kChannelsLast) at.channel = channels.peel(index);
    at.image = int(index);
    return at;
  }
};

// For a grid without channels
template <class Index>
SEPCONV_DEVICE Position locate_pixel(const Grid& grid, Index index) {
  const int col = grid.cols.peel(index), row = grid.rows.peel(index);
  return {int(index), 0, row, col};
}

// With kFlipsFilter, the filter is read turned by 180 degrees.
template <class Config>
SEPCONV_DEVICE void flip_tap(int& row, int& col) {
  if constexpr (Config::kFlipsFilter) {
    row = Config::kFilterHeight - 1 - row;
    col = Config::kFilterWidth - 1 - col;
  }
}

struct Call {
  // A backward launch describes the forward call, with the output's gradient as the output. Its
  // results take the places that a depthwise call has no use for.
  struct {
    char *input, *depthwise_weight;
    union {
      char *depthwise_bias, *bias_gradient;
    };
    union {
      char *pointwise_weight, *weight_gradient;
    };
    union {
      char *pointwise_bias, *partial_sums;
    };
    union {
      char *residual, *input_gradient;
    };
    char* output;
  } data;
  struct {
    Strides input, pointwise_weight, residual, output;
    i64 depthwise_weight, depthwise_bias, pointwise_bias;  // from one channel to the next
  } strides;
  int mid_channels;  // the depthwise stage's outputs, and the pointwise stage's inputs
  int out_channels;
  int in_height, in_width, out_height, out_width;
  int pad_top, pad_left;
  Divisor multiplier;

  template <class Value>
  SEPCONV_DEVICE Global<Value> input(Position at) const {
    return Global<Value>{data.input} + strides.input.of(at);
  }

  template <class Value>
  SEPCONV_DEVICE Global<Value> output(Position at) const {
    return Global<Value>{data.output} + strides.output.of(at);
  }

  template <class Value>
  SEPCONV_DEVICE Global<Value> pointwise_weight(int out_channel, int mid_channel) const {
    return Global<Value>{data.pointwise_weight} +
           strides.pointwise_weight.of({out_channel, mid_channel, 0, 0});
  }

  template <class Config>
  SEPCONV_DEVICE auto tap_address(int mid_channel, int row, int col) const {
    flip_tap<Config>(row, col);
    const auto filter = Global<typename Config::Value>{data.depthwise_weight} +
                        mid_channel * strides.depthwise_weight;
    return filter + (row * i64(Config::kTapRowStride) + col * i64(Config::kTapColStride));
  }

  template <class Config>
  SEPCONV_DEVICE auto tap(int mid_channel, int row, int col) const {
    return tap_address<Config>(mid_channel, row, col).load();
  }

  SEPCONV_DEVICE int source_channel(int mid_channel) const {
    return multiplier.divide(u32(mid_channel));
  }
};

template <class Tiling>
struct Arguments {
  Call call;
  Tiling tiling;
};

}  // namespace sepconv
