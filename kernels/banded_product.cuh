// A warp convolves 16 patches of one channel on the tensor cores. A patch is kRows x 8 outputs.
//
// One row of taps is a banded matrix, which takes a window of kChunks x 8 input columns to 8 output
// columns. The other factor holds one input row from each patch. The band is the same wherever a
// patch lies, so the 16 may lie anywhere, and each input row serves every output row it reaches.
#pragma once

#include "box_tiling.cuh"

namespace sepconv {

template <class Config>
class BandedProduct {
 public:
  using Value = typename Config::Value;
  using Rows = RowAxis<Config>;
  static constexpr int kRows = Config::kPatchRows, kChunks = Config::kChunks;
  static constexpr int kTapRows = Config::kTapRows;
  static constexpr bool kIsOneBlock = kTapRows == Config::kFilterHeight;

  // A staged filter has a zero after each row, and zero rows that fill its last block of taps.
  static constexpr int kFilterPitch = Config::kFilterWidth + 1;
  static constexpr int kFilterCells =
      (Config::kFilterHeight + (kIsOneBlock ? 0 : kTapRows - 1)) * kFilterPitch;

  // The input of this lane's patch, lane % 16. Offsets are bytes within a channel's slot.
  struct Window {
    int first_row, rows;  // the staged rows are 0 to `rows`
    int origin, row_pitch;
    int zeros;  // stands in for a row of padding
  };

  // Lane l holds columns 2 (l % 4) and the next: sums 0 and 1 are of patch l / 4, and sums 2 and 3
  // of patch l / 4 + 8.
  using Sums = float[kRows][4];

  // The first tap of a patch's first output meets column `shift` of its window. `taps` is the same
  // for the whole warp.
  SEPCONV_DEVICE BandedProduct(Window window, Range taps, int shift)
      : window_(window), taps_(taps) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < 2 * kChunks; ++i) {
      const int in_col = i / 2 * kChunkCols + lane % 4 * 2 + i % 2;
      const u32 reach = in_col - shift - lane / 4 * Config::kColStride;
      const u32 tap = reach / Config::kColDilation;
      const bool is_tap = (reach % Config::kColDilation == 0) & (tap < Config::kFilterWidth);
      band_bytes_[i] = pinned((is_tap ? tap : Config::kFilterWidth) * int(sizeof(Value)));
    }
    window_.first_row = pinned(window.first_row);
    window_.origin = pinned(window.origin + lane / kWarpPatches * kVectorBytes);
    if constexpr (kIsOneBlock) {
#pragma unroll
      for (int step = 0; step < kSpan; ++step) lines_[step] = pinned(line(0, step));
    }
  }

  SEPCONV_DEVICE void convolve(Shared<Value> filter, int slot, Sums& sums) const {
    if constexpr (kIsOneBlock) {
      add_tap_block(filter, [&](int step) { return slot + lines_[step]; }, sums);
    } else {
#pragma unroll 1
      for (int row = taps_.first; row < taps_.end; row += kTapRows) {
        add_tap_block(
            filter + row * kFilterPitch, [&](int step) { return slot + line(row, step); }, sums);
      }
    }
  }

  // An Inf or NaN times the band's zeros spoils all 8 columns of a row, so one column tells.
  static SEPCONV_DEVICE bool is_finite(const Sums& sums) {
    float zero = 0;
#pragma unroll
    for (int row = 0; row < kRows; ++row) zero = zero + 0 * sums[row][0] + 0 * sums[row][2];
    return zero == 0;
  }

 private:
  static constexpr int kSpan = Rows::span(kTapRows);

  SEPCONV_DEVICE int line(int tap_row, int step) const {
    const int row = window_.first_row + tap_row * Config::kRowDilation + step * Rows::kStep;
    return within(row, window_.rows) ? window_.origin + row * window_.row_pitch : window_.zeros;
  }

  template <class LineOf>
  SEPCONV_DEVICE void add_tap_block(Shared<Value> filter, LineOf line_of, Sums& sums) const {
    u32 bands[kTapRows][kChunks];
#pragma unroll
    for (int i = 0; i < kTapRows * kChunks; ++i) {
      const int taps = (filter + i / kChunks * kFilterPitch).address, cell = i % kChunks * 2;
      bands[i / kChunks][i % kChunks] =
          interleave(read<2>(taps + band_bytes_[cell]).word[0],
                     read<2>(taps + band_bytes_[cell + 1]).word[0], 0);
    }

#pragma unroll
    for (int step = 0; step < kSpan; ++step) {
      if (Rows::skips(step, kTapRows)) continue;
      const int line = line_of(step);
#pragma unroll
      for (int chunk = 0; chunk + 1 < kChunks; chunk += 2) {
        u32 inputs[4];
        load_matrices(inputs, line + chunk * kVectorBytes);
        for_each_output(step, [&](int row, int tap) {
          multiply_tiles(Value{}, sums[row], inputs, bands[tap][chunk], bands[tap][chunk + 1]);
        });
      }
      if constexpr (kChunks % 2 != 0) {
        u32 inputs[2];
        load_matrices(inputs, line + (kChunks - 1) * kVectorBytes);
        for_each_output(step, [&](int row, int tap) {
          multiply_tiles(Value{}, sums[row], inputs, bands[tap][kChunks - 1]);
        });
      }
    }
  }

  template <class Visit>
  static SEPCONV_DEVICE void for_each_output(int step, Visit visit) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int tap = Rows::tap_between(step, row, kTapRows);
      if (tap >= 0) visit(row, tap);
    }
  }

  Window window_;
  Range taps_;
  int band_bytes_[2 * kChunks];  // where a row of taps holds each of this lane's cells of the band
  int lines_[kSpan];
};

}  // namespace sepconv
