// How a patch's outputs, their inputs and the filter's taps line up along the height or the width.
//
// Under a dilated filter, neighbouring outputs share no input. A patch therefore takes outputs
// that lie kSpacing apart, and kSpacing patches interleave.
#pragma once

#include "call.cuh"

namespace sepconv {

struct Range {
  int first, end;
};

// The first output of a run of kOutputs, where kSpacing such runs interleave
template <int kOutputs, int kSpacing>
SEPCONV_DEVICE int first_interleaved(u32 run) {
  return run / kSpacing * (kSpacing * kOutputs) + run % kSpacing;
}

template <int kOutputs, int kSpacing, int kTaps, int kStride, int kDilation, bool kIsDense = false>
struct Axis {
  static constexpr int kFilterTaps = kTaps;
  // The inputs of a patch lie on a lattice with this step, and are counted in such steps. Vector
  // loads take every input.
  static constexpr int kPitch = kOutputs > 1 ? kSpacing * kStride : 0;
  static constexpr int kStep = kIsDense ? 1 : common_divisor(kPitch, kDilation);
  static constexpr int kOutputSteps = kPitch / kStep, kTapSteps = kDilation / kStep;

  static __device__ constexpr int span(int taps) {
    return (kOutputs - 1) * kOutputSteps + (taps - 1) * kTapSteps + 1;
  }

  // The tap, of the first `taps`, that takes an input to an output; or -1.
  static __device__ constexpr int tap_between(int input, int output, int taps) {
    const int reach = input - output * kOutputSteps;
    const bool meets = reach >= 0 && reach % kTapSteps == 0 && reach / kTapSteps < taps;
    return meets ? reach / kTapSteps : -1;
  }

  // Whether the stride jumps over an input, so that none of the first `taps` meets it
  static __device__ constexpr bool skips(int input, int taps) {
    return input % larger(kOutputSteps, 1) >= taps;
  }

  static SEPCONV_DEVICE int first_output(u32 patch) {
    return first_interleaved<kOutputs, kSpacing>(patch);
  }

  // The taps that meet more than padding, for patches whose windows start from `low` to `high`.
  static SEPCONV_DEVICE Range taps_inside(int low, int high, int size) {
    const int before = -high - (kOutputs - 1) * kPitch, until = size - low;
    return {before > 0 ? (before - 1) / kDilation + 1 : 0,
            until > 0 ? smaller((until - 1) / kDilation + 1, kTaps) : 0};
  }
};

template <class Config>
using RowAxis = Axis<Config::kPatchRows, Config::kRowSpacing, Config::kFilterHeight,
                     Config::kRowStride, Config::kRowDilation>;

template <class Config>
using ColAxis = Axis<Config::kPatchCols, Config::kColSpacing, Config::kFilterWidth,
                     Config::kColStride, Config::kColDilation, (Config::kLoadVector > 1)>;

}  // namespace sepconv
