// Both gradients of a depthwise layer pair the same things: an input, a tap, and the output that
// the tap takes it to. A thread therefore owns a patch of inputs and loads, once, the window of
// output gradients that they reach. Times the taps, it gives the patch's gradient; times the
// inputs, the taps' gradients. A stride only thins out the pairs, all at compile time.
#pragma once

#include "patch.cuh"

namespace sepconv {

// kInputs lie kSpacing apart, and the first at a multiple of the stride. kPhase is the padding
// modulo the stride. Outputs are counted in steps from the first that the kTaps can reach.
template <int kInputs, int kSpacing, int kTaps, int kStride, int kDilation, int kPhase,
          bool kIsDense = false>
struct GradientAxis {
  static_assert(kInputs % kStride == 0 && (kStride == 1 || kSpacing == 1));
  static constexpr int kBehind = ((kTaps - 1) * kDilation - kPhase) / kStride;
  static constexpr int kStep =
      kIsDense || kStride > 1 ? 1 : common_divisor(kInputs > 1 ? kSpacing : 0, kDilation);
  static constexpr int kSpan =
      (((kInputs - 1) * kSpacing + kPhase) / kStride + kBehind) / kStep + 1;

  // The tap that takes an input to the output at this step; or -1.
  static __device__ constexpr int tap_between(int input, int step) {
    const int reach = input * kSpacing + kPhase + (kBehind - step * kStep) * kStride;
    const bool meets = reach >= 0 && reach % kDilation == 0 && reach / kDilation < kTaps;
    return meets ? reach / kDilation : -1;
  }

  // The step that a tap takes an input to; or -1.
  static __device__ constexpr int step_of(int input, int tap) {
    const int reach = input * kSpacing + kPhase + kBehind * kStride - tap * kDilation;
    return reach >= 0 && reach % kStride == 0 ? reach / kStride / kStep : -1;
  }

  static SEPCONV_DEVICE int window_start(int first_input, int padding, int first_tap) {
    return u32(first_input) / kStride + u32(padding) / kStride -
           u32(first_tap * kDilation) / kStride - kBehind;
  }

  static SEPCONV_DEVICE bool is_outside(int window_start, int size) {
    return (window_start + (kSpan - 1) * kStep < 0) | (window_start >= size);
  }
};

// A thread's sums for the weight and bias gradients of kLanes channels, over all of its patches.
// A large filter is cut into blocks of taps, and a thread keeps to one of them.
template <class Config>
struct FilterSums {
  static constexpr int kLanes = Config::kPatchLanes;
  static constexpr int kRows = Config::kTapRows, kCols = Config::kTapCols;
  static constexpr int kBlockCols = ceil_div(Config::kFilterWidth, kCols);
  static constexpr int kBlocks = ceil_div(Config::kFilterHeight, kRows) * kBlockCols;
  static constexpr int kBias = kRows * kCols;  // its sum follows the taps'
  static constexpr int kCount = kBias + Config::kBiasGradient;
  static constexpr int kTaps = Config::kFilterHeight * Config::kFilterWidth;

  float sums[kCount][kLanes] = {};

  static SEPCONV_DEVICE int first_row(u32 block) {
    return kRows < Config::kFilterHeight ? block / kBlockCols * kRows : 0;
  }

  static SEPCONV_DEVICE int first_col(u32 block) { return block % kBlockCols * kCols; }

  // A team is the threads whose sums belong together.
  struct Team {
    int first_thread, channel, tap_block;  // the channel is negative if the team is idle
  };

  // The whole block calls this, with all of shared memory free. It adds up each team's sums in a
  // fixed order, and stores them as this split's partial sums.
  template <class Locate>
  SEPCONV_DEVICE void store_partial(const Call& call, int split, u32 teams, int members,
                                    int member_pitch, Locate locate) const {
    constexpr int kCells = kTaps + Config::kBiasGradient;
    const int pitch = blockDim.x + 1;
#pragma unroll
    for (int i = 0; i < kCount * kLanes; ++i) {
      (Shared<float>{0} + (i * pitch + threadIdx.x)).store(sums[i % kCount][i / kCount]);
    }
    __syncthreads();  // every thread's sums are in shared memory

#pragma unroll 1
    for (u32 index = threadIdx.x; index < teams * (kCount * kLanes); index += blockDim.x) {
      const u32 value = index % (kCount * kLanes), cell = value % kCount;
      const Team team = locate(index / (kCount * kLanes));
      const int row = first_row(team.tap_block) + cell / kCols;
      const int col = first_col(team.tap_block) + cell % kCols;
      const bool is_tap = (row < Config::kFilterHeight) & (col < Config::kFilterWidth);
      if (team.channel < 0 || (cell == kBias ? team.tap_block > 0 : !is_tap)) continue;

      const Shared<float> first = Shared<float>{0} + (value * pitch + team.first_thread);
      float total = 0;
#pragma unroll 8
      for (int member = 0; member < members; ++member) {
        total += (first + member * member_pitch).load();
      }
      const i64 filter = i64(split) * call.out_channels + team.channel + value / kCount;
      const int place = cell == kBias ? kTaps : row * Config::kFilterWidth + col;
      (Global<float>{call.data.partial_sums} + (filter * kCells + place)).store(total);
    }
  }
};

template <class Config>
struct GradientPatch {
  using Sums = FilterSums<Config>;
  static constexpr int kRows = Config::kPatchRows, kCols = Config::kPatchCols;
  static constexpr int kLanes = Config::kPatchLanes, kTapCols = Config::kTapCols;
  using Rows = GradientAxis<kRows, Config::kRowSpacing, Config::kTapRows, Config::kRowStride,
                            Config::kRowDilation, Config::kRowPhase>;
  using Cols = GradientAxis<kCols, Config::kColSpacing, kTapCols, Config::kColStride,
                            Config::kColDilation, Config::kColPhase, (Config::kLoadVector > 1)>;
  static_assert(!Config::kInputGradient || Sums::kBlocks == 1);

  Line<kCols, 0, Config::kInputVector, kLanes, Config::kColSpacing> inputs[kRows];
  Patch<Config> input_gradient;

  static SEPCONV_DEVICE int first_row(u32 patch) {
    return first_interleaved<kRows, Config::kRowSpacing>(patch);
  }

  static SEPCONV_DEVICE int first_col(u32 patch) {
    return first_interleaved<kCols, Config::kColSpacing>(patch);
  }

  template <class Source>
  SEPCONV_DEVICE void load_inputs(const Source& plane, int top, int left) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      inputs[row].load(plane, top, left, row * Config::kRowSpacing);
    }
  }

  // `top` and `left` place the window in the plane of output gradients; taps(row, col, lanes) reads
  // the filter.
  template <class Source, class Taps>
  SEPCONV_DEVICE void add_window(const Source& plane, int top, int left, Taps taps, Sums& filter) {
    float weights[Config::kTapRows][kTapCols][kLanes];
#pragma unroll
    for (int step = 0; step < Rows::kSpan; ++step) {
      // A row of taps is loaded when it is first needed, so a tall filter is never all in
      // registers.
#pragma unroll
      for (int row = 0; row < Config::kRowStride; ++row) {
        const int tap_row = Rows::tap_between(row, step);
#pragma unroll
        for (int col = 0; col < kTapCols; ++col) {
          if (Config::kInputGradient && tap_row >= 0) taps(tap_row, col, weights[tap_row][col]);
        }
      }
      if (step < Config::kPaddingAbove || step >= Config::kPaddingBelow) continue;

      Line<Cols::kSpan, Config::kLoadLead, Config::kLoadVector, kLanes, Cols::kStep> line;
      line.load(plane, top, left, step * Rows::kStep);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const int tap_row = Rows::tap_between(row, step);
        if (tap_row >= 0) add_line(line, row, weights[tap_row], &filter.sums[tap_row * kTapCols]);
      }
    }
  }

  // Each output's gradient must count once, so a patch adds one for each stride of its inputs.
  template <class Source>
  static SEPCONV_DEVICE void add_bias(const Source& plane, int top, int left, Sums& filter) {
    constexpr int kOwnCols = kCols / Config::kColStride;
#pragma unroll
    for (int row = 0; row < kRows / Config::kRowStride; ++row) {
      Line<kOwnCols, 0, Config::kLoadVector, kLanes, Config::kColSpacing> line;
      line.load(plane, top, left, row * Config::kRowSpacing);
#pragma unroll
      for (int i = 0; i < kOwnCols * kLanes; ++i) {
        filter.sums[Sums::kBias][i % kLanes] += line.at(i / kLanes, i % kLanes);
      }
    }
  }

  // All the work of the patch whose first input is at `row` and `col`. The sources may be bands,
  // which start at `input_top` and `gradient_top`. gradients(j) is the plane of the channel's j-th
  // output, and taps(j, tap) points into its filter.
  template <class Source, class Gradients, class Taps>
  SEPCONV_DEVICE void compute(const Call& call, int row, int col, int tap_block,
                              const Source& input, int input_top, Gradients gradients,
                              int gradient_top, Taps taps, Sums& filter) {
    const int top =
        Rows::window_start(row, call.pad_top, Sums::first_row(tap_block)) - gradient_top;
    const int left = Cols::window_start(col, call.pad_left, Sums::first_col(tap_block));
    if constexpr (Config::kFilterGradient) {
      const auto plane = gradients(0);
      if constexpr (Config::kBiasGradient) {
        if (tap_block == 0) {
          add_bias(plane, u32(row) / Config::kRowStride - gradient_top,
                   u32(col) / Config::kColStride, filter);
        }
      }
      const bool is_idle =
          Rows::is_outside(top, plane.height) | Cols::is_outside(left, plane.width);
      if (Sums::kBlocks > 1 && is_idle) return;
      load_inputs(input, row - input_top, col);
    }
#pragma unroll 1
    for (int j = 0; j < (Config::kFilterGradient ? 1 : Config::kMultiplier); ++j) {
      const auto read_taps = [&](int tap_row, int tap_col, float* lanes) {
        taps(j, tap_row * Config::kFilterWidth + tap_col).template load<kLanes>(lanes);
      };
      add_window(gradients(j), top, left, read_taps, filter);
    }
  }

  // Stores the input gradient to global memory.
  SEPCONV_DEVICE void store(const Call& call, const Strides& strides, Position at) const {
    using Values = Global<typename Config::Value>;
    const Plane<Values> plane = {
        Values{call.data.input_gradient} + strides.of({at.image, at.channel, 0, 0}), strides.row,
        Config::kOutputColPitch, call.in_height, call.in_width};
    input_gradient.store(plane, at.row, at.col);
  }

 private:
  template <class Window>
  SEPCONV_DEVICE void add_line(const Window& line, int row, const float (*weights)[kLanes],
                               float (*sums)[kLanes]) {
#pragma unroll
    for (int i = 0; i < kCols * kLanes; ++i) {
#pragma unroll
      for (int tap = 0; tap < kTapCols; ++tap) {
        const int col = i / kLanes, lane = i % kLanes, step = Cols::step_of(col, tap);
        if (step < Config::kPaddingLeft || step >= Config::kPaddingRight) continue;
        const float gradient = line.at(step, lane);
        if constexpr (Config::kInputGradient) {
          input_gradient.sums[row][i] += weights[tap][lane] * gradient;
        }
        if constexpr (Config::kFilterGradient) {
          sums[tap][lane] += inputs[row].at(col, lane) * gradient;
        }
      }
    }
  }
};

}  // namespace sepconv
