// The depthwise filters in global memory.
#pragma once

#include "call.cuh"

namespace sepconv {

// The whole block reads `filters` filters with coalesced loads, and stores each tap at
// place(filter, tap). Taps are numbered row by row. `meanwhile` runs once, in every thread,
// before the first of them is waited for.
template <class Config, int kInFlight, class Place, class Meanwhile>
SEPCONV_DEVICE void stage_filters(const Call& call, int first_channel, int filters, Place place,
                                  Meanwhile meanwhile) {
  using Value = typename Config::Value;
  constexpr u32 kWidth = Config::kFilterWidth, kTaps = Config::kFilterHeight * kWidth;
  const u32 count = filters * kTaps;
  const auto dense = Global<Value>{call.data.depthwise_weight} + i64(first_channel) * kTaps;
  float values[kInFlight];
  const auto load = [&](u32 first) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const u32 index = smaller(first + i * blockDim.x, count - 1), tap = index % kTaps;
      const u32 source = Config::kFlipsFilter ? index + (kTaps - 1) - 2 * tap : index;
      values[i] = Config::kDenseFilters
                      ? (dense + source).load()
                      : call.tap<Config>(first_channel + index / kTaps, tap / kWidth, tap % kWidth);
    }
  };

  load(threadIdx.x);
  meanwhile();
#pragma unroll 1
  for (u32 first = threadIdx.x;;) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const u32 index = first + i * blockDim.x;
      place(index / kTaps, index % kTaps).template store<1>(&values[i], index < count);
    }
    first += kInFlight * blockDim.x;
    if (first >= count) return;
    load(first);
  }
}

// For threads that lie along the channels, filters are staged tap by tap.
template <class Config>
SEPCONV_DEVICE Shared<float> transposed_tap(int channel, int tap) {
  return Shared<float>{0} + (tap * Config::kTapPitch + channel);
}

// Reads such filters for Patch::convolve(), from this channel on.
template <class Config>
SEPCONV_DEVICE auto transposed_filters(int channel) {
  return [filters = transposed_tap<Config>(channel, 0)](int lane, int row, int col) {
    float lanes[Config::kPatchLanes];
    (filters + (row * Config::kFilterWidth + col) * Config::kTapPitch)
        .template load<Config::kPatchLanes>(lanes);
    return lanes[lane];
  };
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
