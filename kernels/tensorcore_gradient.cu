// The weight and bias gradients of 16-bit values on the tensor cores. A block stages a box of the
// input and of the output's gradient, and a warp takes one channel and one block of tap rows at a
// time. For each tap row it sums, over all patches, the products of every column of the window with
// each of the 8 columns of outputs. A tap's gradient lies along a diagonal of that matrix. Staging
// is the limit, with the tensor cores on the largest filters.
#include "box_tiling.cuh"

namespace sepconv {

template <class Config>
struct TensorcoreGradient : Boxes<Config> {
  using Base = Boxes<Config>;
  using Value = typename Config::Value;
  using Share = typename Base::Share;
  using StagedRows = typename Base::StagedRows;
  using Rows = RowAxis<Config>;
  using Tiling = BoxTiling;
  static constexpr int kMaxThreads = Config::kMaxThreads, kMinBlocks = Config::kMinBlocks;
  static constexpr int kRows = Config::kPatchRows, kTapRows = Config::kTapRows;
  static constexpr int kHeight = Config::kFilterHeight, kWidth = Config::kFilterWidth;
  static constexpr int kTapBlocks = ceil_div(kHeight, kTapRows);
  static constexpr int kTiles = ceil_div(Config::kChunks, 2);  // of 16 columns of the window

  // Lane l holds output columns 2 (l % 4) and the next: sums 0 and 1 are of window column l / 4,
  // and sums 2 and 3 of column l / 4 + 8.
  struct Sums {
    float taps[kTapRows][kTiles][4] = {};
    float bias[4] = {};
  };

  static SEPCONV_DEVICE void add_patches(const Tiling& tiling, const Share& share,
                                         StagedRows staged, int channel, int first_tap,
                                         int first_patch, Sums& sums) {
    const int lane = threadIdx.x % kWarpSize, half = lane / kWarpPatches;
    const auto patch = [&](int i) {
      return Base::locate_patch(tiling, smaller(first_patch + i, tiling.patches - 1));
    };
    const bool sums_bias = Config::kBiasGradient && first_tap == 0;
    if constexpr (kTapBlocks > 1) {
      const Range taps = Rows::taps_inside(
          staged.window_top(patch(0)), staged.window_top(patch(kWarpPatches - 1)), staged.count);
      if (!sums_bias && (first_tap >= taps.end || first_tap + kTapRows <= taps.first)) return;
    }
    const Position mine = patch(lane % kWarpPatches);
    const int slot = Base::Input::slot(tiling.input, u32(channel) / Config::kMultiplier);
    const int zeros = slot + tiling.zeros;

    // Each load takes two rows of the output's gradient.
    u32 gradients[ceil_div(kRows, 2)][4];
    const bool exists = first_patch + lane % kWarpPatches < tiling.patches;
    const int corner =
        Base::Output::slot(tiling.output, channel) + Base::output_offset(tiling, mine);
#pragma unroll
    for (int row = 0; row < kRows; row += 2) {
      const int down = (row + half) * Config::kRowSpacing;
      const bool inside = exists & (row + half < kRows) & (mine.row + down < share.extent.row);
      load_transposed_matrices(gradients[row / 2],
                               inside ? corner + down * tiling.output.row_pitch : zeros);
    }
    const auto add = [&](float* tile, const u32(&window)[4], int row) {
      const u32* pair = &gradients[row / 2][row % 2 * 2];
      multiply_tiles(Value{}, tile, window, pair[0], pair[1]);
    };
    if (sums_bias) {
      const u32 one = pack_pair(Value{}, 1.0f, 1.0f), ones[] = {one, one, one, one};
#pragma unroll
      for (int row = 0; row < kRows; ++row) add(sums.bias, ones, row);
    }

    const int top = staged.window_top(mine) + first_tap * Config::kRowDilation;
    const int origin = slot + Base::window_origin(tiling, mine);
#pragma unroll
    for (int step = 0; step < Rows::span(kTapRows); ++step) {
      if (Rows::skips(step, kTapRows)) continue;
      const int in_row = top + step * Rows::kStep;
      const int line =
          within(in_row, staged.count) ? origin + in_row * tiling.input.row_pitch : zeros;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        u32 words[4];
        const int chunk = 2 * tile + (2 * tile + 1 < Config::kChunks ? half : 0);
        load_transposed_matrices(words, line + chunk * kVectorBytes);
        const u32 window[] = {words[0], words[2], words[1], words[3]};
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          const int tap = Rows::tap_between(step, row, kTapRows);
          if (tap >= 0) add(sums.taps[tap][tile], window, row);
        }
      }
    }
  }

  // The warp adds up the diagonals through its part of shared memory, kDiagonalRows at a time. That
  // has a line for each column of outputs, with a cell for each tap and one for the bias. A cell
  // that the window leaves out stays zero.
  static SEPCONV_DEVICE void store_diagonals(const Call& call, const Tiling& tiling, int first_tap,
                                             const Sums& sums, Global<float> partial) {
    constexpr int kGroup = Config::kDiagonalRows, kPitch = Config::kDiagonalPitch;
    constexpr int kBias = kGroup * kWidth;
    const int lane = pinned(threadIdx.x) % kWarpSize;
    // This kernel stages no filters, so the lines take their place.
    const auto lines =
        Shared<float>{tiling.filters} + threadIdx.x / kWarpSize * kChunkCols * kPitch;
    int cells[kTiles * 4];
#pragma unroll
    for (int i = 0; i < kTiles * 4; ++i) {
      const int in_col = i / 2 * kChunkCols + lane / 4, out_col = lane % 4 * 2 + i % 2;
      const u32 reach = in_col - (tiling.lead - call.pad_left) - out_col * Config::kColStride;
      const u32 tap = reach / Config::kColDilation;
      const bool is_tap = (reach % Config::kColDilation == 0) & (tap < kWidth);
      cells[i] = is_tap && i / 2 < Config::kChunks ? out_col * kPitch + int(tap) : -1;
    }

#pragma unroll
    for (int first = 0; first < kTapRows; first += kGroup) {
#pragma unroll
      for (int i = 0; i < kGroup * kTiles * 4; ++i) {
        const int row = i / (kTiles * 4), cell = i % (kTiles * 4);
        if (first + row >= kTapRows) continue;
        (lines + (cells[cell] + row * kWidth))
            .template store<1>(&sums.taps[first + row][cell / 4][cell % 4], cells[cell] >= 0);
      }
      const bool has_bias = Config::kBiasGradient && first == 0 && first_tap == 0;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        (lines + ((2 * lane + i) * kPitch + kBias))
            .template store<1>(&sums.bias[i], has_bias & (lane < 4));
      }
      __syncwarp();  // the lines are complete

      const int rows = smaller(smaller(kGroup, kTapRows - first), kHeight - first_tap - first);
#pragma unroll
      for (int start = 0; start < kBias + Config::kBiasGradient; start += kWarpSize) {
        const int cell = smaller(start + lane, kBias);
        float total = 0;
#pragma unroll
        for (int col = 0; col < kChunkCols; ++col) total += (lines + (col * kPitch + cell)).load();
        const bool is_bias = has_bias & (start + lane == kBias);
        const int place = is_bias ? kHeight * kWidth : (first_tap + first) * kWidth + cell;
        (partial + place).template store<1>(&total, is_bias | (cell < rows * kWidth));
      }
      __syncwarp();  // they have been read
    }
  }

  // Each box is a split of its channels.
  static SEPCONV_DEVICE Global<float> partial_sums(const Call& call, const Tiling& tiling,
                                                   int channel) {
    const Position box = Base::locate_box(tiling);
    const u32 split =
        (box.image * tiling.boxes.rows.value + box.row) * tiling.boxes.cols.value + box.col;
    const int first_channel = box.channel * tiling.box.channel * Config::kMultiplier;
    const i64 filter = i64(split) * call.out_channels + (first_channel + channel);
    return Global<float>{call.data.partial_sums} +
           filter * (kHeight * kWidth + Config::kBiasGradient);
  }

  static SEPCONV_DEVICE void run(const Call& call, const Tiling& tiling) {
    // Stage
    const Share share = Base::locate_share(call, tiling);
    const auto staged = Base::locate_input(call, tiling, share);
    Base::start_loading_input(call, tiling, share, staged);
    Base::output_box(call, tiling, share).start_loading();
    wait_for_copies();
    __syncthreads();  // both boxes are complete

    // Compute
#pragma unroll 1
    for (u32 unit = threadIdx.x / kWarpSize; unit < tiling.round_channels.value * kTapBlocks;
         unit += blockDim.x / kWarpSize) {
      u32 tap_block = unit;
      const int channel = tiling.round_channels.peel(tap_block);
      const int first_tap = kTapBlocks > 1 ? tap_block * kTapRows : 0;
      if (channel >= share.extent.channel) continue;
      Sums sums;
#pragma unroll 1
      for (int patch = 0; patch < tiling.patches; patch += kWarpPatches) {
        add_patches(tiling, share, staged.rows(), channel, first_tap, patch, sums);
      }
      store_diagonals(call, tiling, first_tap, sums, partial_sums(call, tiling, channel));
    }
  }
};

}  // namespace sepconv
