// A patch is the block of depthwise outputs that one thread keeps in registers: kRows x kCols
// pixels of kLanes neighbouring channels. Each input row is loaded once, in vectors, and feeds
// every tap and output that needs it. The input may lie in global or in shared memory.
//
// Blocks of taps that meet only padding are skipped at run time. Where one patch covers a whole
// axis, the padding is known at compile time and skipped tap by tap: it is the window's rows before
// kPaddingAbove and from kPaddingBelow on, and likewise its columns.
#pragma once

#include "axis.cuh"
#include "epilogue.cuh"

namespace sepconv {

// With kHoldsPadding the padding lies in memory, so loads need no bounds checks.
template <class Pointer, bool kHoldsPadding = false>
struct Plane {
  static constexpr bool kIsPadded = kHoldsPadding;

  Pointer origin;
  typename Pointer::Offset row_stride, col_stride;
  int height, width;
};

template <class Pointer>
SEPCONV_DEVICE Plane<Pointer> dense_plane(Pointer origin, int height, int width) {
  return {origin, width, 1, height, width};
}

// kColPitch is the column stride, or 0 if that is known only at launch.
template <class Config>
SEPCONV_DEVICE auto input_plane(const Call& call, int image, int channel) {
  using Value = typename Config::Value;
  return Plane<Global<Value>>{call.input<Value>({image, channel, 0, 0}), call.strides.input.row,
                              Config::kColPitch ? Config::kColPitch : call.strides.input.col,
                              call.in_height, call.in_width};
}

// Loads kSpan columns of one row, kStep apart, with zeros outside the plane. The first column lies
// kLead past a multiple of kVector and the width is such a multiple, so no vector straddles an
// edge.
template <int kSpan, int kLead, int kVector, int kLanes, int kStep = 1>
struct Line {
  static_assert(kVector == 1 || kLanes == 1, "vectors run along columns or along channels");
  static_assert(kVector == 1 || kStep == 1);
  static constexpr int kEnd = kLead + kSpan;

  float values[ceil_div(kEnd, kVector) * kVector * kLanes];

  SEPCONV_DEVICE float at(int col, int lane) const { return values[(kLead + col) * kLanes + lane]; }

  template <class Source>
  SEPCONV_DEVICE void load(const Source& plane, int top, int first_col, int down = 0) {
    const int aligned_col = first_col - kLead;
    const auto corner =
        (plane.origin + top * plane.row_stride + aligned_col * plane.col_stride).base();
    load_from<0>(plane, (corner + down * plane.row_stride).base(), within(top + down, plane.height),
                 aligned_col);
  }

 private:
  // The narrowest aligned vector that holds columns first to last.
  static __device__ constexpr int covering_width(int first, int last) {
    int width = 1;
    while (first / width != last / width) width *= 2;
    return width;
  }

  template <int kSlot, class Source, class Pointer>
  SEPCONV_DEVICE void load_from(const Source& plane, Pointer start, bool is_row, int col) {
    if constexpr (kSlot < kEnd) {
      constexpr int kFirst = larger(kSlot, kLead), kLast = smaller(kSlot + kVector, kEnd) - 1;
      constexpr int kWidth = covering_width(kFirst, kLast);
      constexpr int kStart = kFirst / kWidth * kWidth;
      const bool inside = Source::kIsPadded || (is_row & within(col + kSlot * kStep, plane.width));
      (start + kStart * kStep * plane.col_stride)
          .template load_or_zero<kWidth * kLanes>(inside, &values[kStart * kLanes]);
      load_from<kSlot + kVector>(plane, start, is_row, col);
    }
  }
};

template <class Config>
struct Patch {
  static constexpr int kRows = Config::kPatchRows, kCols = Config::kPatchCols;
  static constexpr int kLanes = Config::kPatchLanes;
  using Rows = RowAxis<Config>;
  using Cols = ColAxis<Config>;

  float sums[kRows][kCols * kLanes] = {};

  static SEPCONV_DEVICE Position first_output(Position patch) {
    return {patch.image, patch.channel * kLanes, Rows::first_output(patch.row),
            Cols::first_output(patch.col)};
  }

  // `top` and `left` place the first output's window in the plane; tap(lane, row, col) reads the
  // filter. Only one block of taps is unrolled, which bounds code size and registers.
  template <class Source, class Tap>
  SEPCONV_DEVICE void convolve(const Source& plane, int top, int left, Tap tap) {
    static_assert(Config::kFilterHeight % Config::kTapRows == 0);
    static_assert(Config::kFilterWidth % Config::kTapCols == 0);
    static_assert(Config::kLoadVector == 1 || Config::kTapCols == Config::kFilterWidth);
    static_assert(kCols * Config::kColStride % Config::kLoadVector == 0);
    const Range rows = blocks_inside<Rows, Config::kTapRows>(top, plane.height);
    const Range cols = blocks_inside<Cols, Config::kTapCols>(left, plane.width);
#pragma unroll 1
    for (int row = rows.first; row < rows.end; row += Config::kTapRows) {
#pragma unroll 1
      for (int col = cols.first; col < cols.end; col += Config::kTapCols) {
        add_tap_block(plane, top + row * Config::kRowDilation, left + col * Config::kColDilation,
                      [&](int lane, int i, int j) { return tap(lane, row + i, col + j); });
      }
    }
  }

  // Convolves from global memory, for the patch whose first output is `out`.
  template <class Tap>
  SEPCONV_DEVICE void convolve(const Call& call, Position out, Tap tap) {
    convolve(input_plane<Config>(call, out.image, call.source_channel(out.channel)),
             out.row * Config::kRowStride - call.pad_top,
             out.col * Config::kColStride - call.pad_left, tap);
  }

  SEPCONV_DEVICE void convolve(const Call& call, Position out) {
    convolve(call, out, [&](int lane, int row, int col) {
      return call.tap<Config>(out.channel + lane, row, col);
    });
  }

  SEPCONV_DEVICE void finish(const Call& call, int first_channel) {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto epilogue = depthwise_epilogue<Config>(call, first_channel + lane);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
#pragma unroll
        for (int col = 0; col < kCols; ++col) {
          float& sum = sums[row][col * kLanes + lane];
          sum = epilogue(sum);
        }
      }
    }
  }

  // Stores the part of the patch that lies inside the plane.
  template <class Pointer>
  SEPCONV_DEVICE void store(const Plane<Pointer>& plane, int top, int left) const {
    constexpr int kVector = Config::kStoreVector;
    static_assert(kCols % kVector == 0 && (kVector == 1 || kLanes * Config::kColSpacing == 1));
    const Pointer corner = (plane.origin + top * plane.row_stride + left * plane.col_stride).base();
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int col = 0; col < kCols; col += kVector) {
        const int down = row * Config::kRowSpacing, across = col * Config::kColSpacing;
        const bool inside = (down < plane.height - top) & (across < plane.width - left);
        ((corner + down * plane.row_stride).base() + across * plane.col_stride)
            .template store<kVector * kLanes>(&sums[row][col * kLanes], inside);
      }
    }
  }

  SEPCONV_DEVICE void store(const Call& call, Position out) const {
    using Value = typename Config::Value;
    const Plane<Global<Value>> plane = {call.output<Value>({out.image, out.channel, 0, 0}),
                                        call.strides.output.row, Config::kOutputColPitch,
                                        call.out_height, call.out_width};
    store(plane, out.row, out.col);
  }

 private:
  // Whole blocks of taps, within the filter, that hold all those that meet more than padding
  template <class Along, int kBlock>
  static SEPCONV_DEVICE Range blocks_inside(int start, int size) {
    if constexpr (kBlock == Along::kFilterTaps) return {0, kBlock};
    const Range taps = Along::taps_inside(start, start, size);
    const int count = u32(larger(taps.end - taps.first, 0) + kBlock - 1) / kBlock * kBlock;
    const int first = smaller(taps.first, Along::kFilterTaps - count);
    return {first, first + count};
  }

  template <class Source, class Tap>
  SEPCONV_DEVICE void add_tap_block(const Source& plane, int top, int left, Tap tap) {
    constexpr int kTapRows = Config::kTapRows, kTapCols = Config::kTapCols;
    float taps[kTapRows][kTapCols * kLanes];

    // The compiler drops the loads of rows and columns that no tap meets.
#pragma unroll
    for (int in_row = 0; in_row < Rows::span(kTapRows); ++in_row) {
      // A row of taps is loaded when it is first needed, so a tall block is never all in registers.
      if (const int tap_row = Rows::tap_between(in_row, 0, kTapRows); tap_row >= 0) {
#pragma unroll
        for (int i = 0; i < kTapCols * kLanes; ++i) {
          taps[tap_row][i] = tap(i % kLanes, tap_row, i / kLanes);
        }
      }
      if (in_row < Config::kPaddingAbove || in_row >= Config::kPaddingBelow) continue;

      Line<Cols::span(kTapCols), Config::kLoadLead, Config::kLoadVector, kLanes, Cols::kStep> line;
      line.load(plane, top, left, in_row * Rows::kStep);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const int tap_row = Rows::tap_between(in_row, row, kTapRows);
        if (tap_row < 0) continue;
#pragma unroll
        for (int tap_col = 0; tap_col < kTapCols; ++tap_col) {
#pragma unroll
          for (int i = 0; i < kCols * kLanes; ++i) {
            const int lane = i % kLanes;
            const int in_col = i / kLanes * Cols::kOutputSteps + tap_col * Cols::kTapSteps;
            if (in_col < Config::kPaddingLeft || in_col >= Config::kPaddingRight) continue;
            sums[row][i] += taps[tap_row][tap_col * kLanes + lane] * line.at(in_col, lane);
          }
        }
      }
    }
  }
};

}  // namespace sepconv
