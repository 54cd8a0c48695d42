// The depthwise filters in global memory.
#pragma once

#include "call.cuh"

namespace sepconv {

// The whole block reads `filters` filters with coalesced loads, and passes each tap to
// keep(filter, tap, value). Taps are numbered row by row.
template <class Config, class ChannelOf, class Keep>
SEPCONV_DEVICE void stage_filters(const Call& call, int filters, ChannelOf channel_of, Keep keep) {
  constexpr u32 kWidth = Config::kFilterWidth, kTaps = Config::kFilterHeight * kWidth;
  constexpr bool kEvenlySpaced = Config::kTapRowStride == i64(kWidth) * Config::kTapColStride;
  constexpr int kInFlight = 4;
  const u32 count = filters * kTaps;
#pragma unroll 1
  for (u32 first = threadIdx.x; first < count; first += kInFlight * blockDim.x) {
    float values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const u32 index = smaller(first + i * blockDim.x, count - 1), tap = index % kTaps;
      values[i] = call.tap<Config>(channel_of(index / kTaps), kEvenlySpaced ? 0 : tap / kWidth,
                                   kEvenlySpaced ? tap : tap % kWidth);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const u32 index = first + i * blockDim.x;
      if (index < count) keep(index / kTaps, index % kTaps, values[i]);
    }
  }
}

// One output's sum, tap by tap.
template <class Config, int kUnroll>
SEPCONV_DEVICE auto sum_window(const Call& call, Position out) {
  using Value = typename Config::Value;
  Sum<Value> sum = 0;
#pragma unroll kUnroll
  for (int tap_row = 0; tap_row < Config::kFilterHeight; ++tap_row) {
#pragma unroll kUnroll
    for (int tap_col = 0; tap_col < Config::kFilterWidth; ++tap_col) {
      const Position in = {
          out.image, call.source_channel(out.channel),
          out.row * Config::kRowStride + tap_row * Config::kRowDilation - call.pad_top,
          out.col * Config::kColStride + tap_col * Config::kColDilation - call.pad_left};
      const bool inside = within(in.row, call.in_height) && within(in.col, call.in_width);
      sum += call.input<Value>(in).load_or_zero(inside) *
             call.tap<Config>(out.channel, tap_row, tap_col);
    }
  }
  return sum;
}

}  // namespace sepconv
