// A patch is the block of depthwise outputs that one thread keeps in registers: kRows x kCols
// pixels of kLanes neighbouring channels. Each input row is loaded once, in vectors, and feeds
// every tap and output that needs it. The input may lie in global or in shared memory.
#pragma once

#include "epilogue.cuh"

namespace sepconv {

template <class Pointer>
struct Plane {
  Pointer origin;
  typename Pointer::Offset row_stride, col_stride;
  int height, width;
};

template <class Config>
SEPCONV_DEVICE auto input_plane(const Call& call, int image, int channel) {
  using Value = typename Config::Value;
  return Plane<Global<Value>>{call.input<Value>({image, channel, 0, 0}), call.strides.input.row,
                              Config::kDenseCols ? 1 : call.strides.input.col, call.in_height,
                              call.in_width};
}

// Loads kSpan columns of one row, with zeros outside the plane. The first column lies kLead past a
// multiple of kVector and the width is such a multiple, so no vector straddles an edge.
template <int kSpan, int kLead, int kVector, int kLanes>
struct Line {
  static_assert(kVector == 1 || kLanes == 1, "vectors run along columns or along channels");
  static constexpr int kEnd = kLead + kSpan;

  float values[ceil_div(kEnd, kVector) * kVector * kLanes];

  SEPCONV_DEVICE float at(int col, int lane) const { return values[(kLead + col) * kLanes + lane]; }

  template <class Pointer>
  SEPCONV_DEVICE void load(const Plane<Pointer>& plane, int row, int first_col) {
    const int aligned_col = first_col - kLead;
    const Pointer start = plane.origin + row * plane.row_stride + aligned_col * plane.col_stride;
    load_from<0>(plane, start, within(row, plane.height), aligned_col);
  }

 private:
  // The narrowest aligned vector that holds columns first to last.
  static __device__ constexpr int covering_width(int first, int last) {
    int width = 1;
    while (first / width != last / width) width *= 2;
    return width;
  }

  template <int kSlot, class Pointer>
  SEPCONV_DEVICE void load_from(const Plane<Pointer>& plane, Pointer start, bool is_row, int col) {
    if constexpr (kSlot < kEnd) {
      constexpr int kFirst = larger(kSlot, kLead), kLast = smaller(kSlot + kVector, kEnd) - 1;
      constexpr int kWidth = covering_width(kFirst, kLast);
      constexpr int kStart = kFirst / kWidth * kWidth;
      const bool inside = is_row & within(col + kSlot, plane.width);
      (start + kStart * plane.col_stride)
          .template load_or_zero<kWidth * kLanes>(inside, &values[kStart * kLanes]);
      load_from<kSlot + kVector>(plane, start, is_row, col);
    }
  }
};

template <class Config>
struct Patch {
  static constexpr int kRows = Config::kPatchRows, kCols = Config::kPatchCols;
  static constexpr int kLanes = Config::kPatchLanes;

  float sums[kRows][kCols * kLanes] = {};

  // `top` and `left` place the first output's window in the plane; tap(lane, row, col) reads the
  // filter. Only one block of taps is unrolled, which bounds code size and registers.
  template <class Pointer, class Tap>
  SEPCONV_DEVICE void convolve(const Plane<Pointer>& plane, int top, int left, Tap tap) {
    static_assert(Config::kFilterHeight % Config::kTapRows == 0);
    static_assert(Config::kFilterWidth % Config::kTapCols == 0);
    static_assert(Config::kLoadVector == 1 || Config::kTapCols == Config::kFilterWidth);
    static_assert(kCols * Config::kColStride % Config::kLoadVector == 0);
#pragma unroll 1
    for (int row = 0; row < Config::kFilterHeight; row += Config::kTapRows) {
#pragma unroll 1
      for (int col = 0; col < Config::kFilterWidth; col += Config::kTapCols) {
        add_tap_block(plane, top + row * Config::kRowDilation, left + col * Config::kColDilation,
                      [&](int lane, int i, int j) { return tap(lane, row + i, col + j); });
      }
    }
  }

  // Convolves from global memory, for the patch whose first output is `out`.
  SEPCONV_DEVICE void convolve(const Call& call, Position out) {
    convolve(
        input_plane<Config>(call, out.image, call.source_channel(out.channel)),
        out.row * Config::kRowStride - call.pad_top, out.col * Config::kColStride - call.pad_left,
        [&](int lane, int row, int col) { return call.tap<Config>(out.channel + lane, row, col); });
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
    static_assert(kCols % kVector == 0 && (kVector == 1 || kLanes == 1));
    const Pointer corner = plane.origin + top * plane.row_stride + left * plane.col_stride;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int col = 0; col < kCols; col += kVector) {
        const bool inside = (row < plane.height - top) & (col < plane.width - left);
        (corner + row * plane.row_stride + col * plane.col_stride)
            .template store<kVector * kLanes>(&sums[row][col * kLanes], inside);
      }
    }
  }

 private:
  template <class Pointer, class Tap>
  SEPCONV_DEVICE void add_tap_block(const Plane<Pointer>& plane, int top, int left, Tap tap) {
    constexpr int kTapRows = Config::kTapRows, kTapCols = Config::kTapCols;
    constexpr int kRowStride = Config::kRowStride, kRowDilation = Config::kRowDilation;
    constexpr int kColStride = Config::kColStride, kColDilation = Config::kColDilation;
    constexpr int kRowSpan = (kRows - 1) * kRowStride + (kTapRows - 1) * kRowDilation + 1;
    constexpr int kColSpan = (kCols - 1) * kColStride + (kTapCols - 1) * kColDilation + 1;

    float taps[kTapRows][kTapCols * kLanes];
#pragma unroll
    for (int i = 0; i < kTapRows * kTapCols * kLanes; ++i) {
      const int lane = i % kLanes, col = i / kLanes % kTapCols, row = i / (kLanes * kTapCols);
      taps[row][col * kLanes + lane] = tap(lane, row, col);
    }

    // The compiler drops the loads of rows and columns that no tap meets.
#pragma unroll
    for (int in_row = 0; in_row < kRowSpan; ++in_row) {
      Line<kColSpan, Config::kLoadLead, Config::kLoadVector, kLanes> line;
      line.load(plane, top + in_row, left);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const int reach = in_row - row * kRowStride;
        if (reach < 0 || reach % kRowDilation != 0 || reach / kRowDilation >= kTapRows) continue;
#pragma unroll
        for (int tap_col = 0; tap_col < kTapCols; ++tap_col) {
#pragma unroll
          for (int i = 0; i < kCols * kLanes; ++i) {
            const int lane = i % kLanes, col = i / kLanes;
            sums[row][i] += taps[reach / kRowDilation][tap_col * kLanes + lane] *
                            line.at(col * kColStride + tap_col * kColDilation, lane);
          }
        }
      }
    }
  }
};

}  // namespace sepconv
