// A block owns a box of outputs. It stages their inputs, halo and zero padding included, in shared
// memory, so global memory is read once and the inner loop has no bounds checks. A thread owns a
// few outputs of one column. One shared-memory read for every multiply-add is the limit.
//
// A filter whose halo does not fit is applied one block of taps at a time.
#include "epilogue.cuh"

namespace sepconv {

// Numbers the cells of a box so that neighbouring threads touch neighbouring global memory.
template <bool kChannelsLast, int kChannels, int kRows, int kCols>
struct Box {
  static constexpr int kCells = kChannels * kRows * kCols;

  static SEPCONV_DEVICE Position locate(int cell) {
    if (kChannelsLast) {
      return {0, cell % kChannels, cell / (kChannels * kCols), cell / kChannels % kCols};
    }
    return {0, cell / (kRows * kCols), cell / kCols % kRows, cell % kCols};
  }

  static SEPCONV_DEVICE int cell(int channel, int row, int col) {
    return kChannelsLast ? (row * kCols + col) * kChannels + channel
                         : (channel * kRows + row) * kCols + col;
  }
};

template <class Config>
struct TiledDepthwise {
  using Value = typename Config::Value;
  using Tiling = Grid;
  static constexpr bool kChannelsLast = Config::kChannelsLast;
  static constexpr int kChannels = Config::kTileChannels;
  static constexpr int kRows = Config::kTileRows, kCols = Config::kTileCols;
  static constexpr int kThreadRows = Config::kThreadRows;
  static constexpr int kTapRows = Config::kTapRows, kTapCols = Config::kTapCols;

  using Threads = Box<kChannelsLast, kChannels, kRows / kThreadRows, kCols>;
  using Taps = Box<true, kChannels, kTapRows, kTapCols>;
  using Halo = Box<kChannelsLast, kChannels,
                   (kRows - 1) * Config::kRowStride + (kTapRows - 1) * Config::kRowDilation + 1,
                   (kCols - 1) * Config::kColStride + (kTapCols - 1) * Config::kColDilation + 1>;
  static constexpr int kMaxThreads = Threads::kCells, kMinBlocks = 1;
  static_assert(kRows % kThreadRows == 0);
  static_assert(Config::kFilterHeight % kTapRows == 0 && Config::kFilterWidth % kTapCols == 0);

  static SEPCONV_DEVICE Shared<float> halo() { return {0}; }
  static SEPCONV_DEVICE Shared<float> taps() { return halo() + Halo::kCells; }

  static SEPCONV_DEVICE void stage(const Call& call, Position tile, int tap_row, int tap_col) {
    const int top = tile.row * Config::kRowStride + tap_row * Config::kRowDilation - call.pad_top;
    const int left = tile.col * Config::kColStride + tap_col * Config::kColDilation - call.pad_left;
    const int last_channel = call.out_channels - 1;
#pragma unroll 4
    for (int cell = threadIdx.x; cell < Halo::kCells; cell += kMaxThreads) {
      const Position at = Halo::locate(cell);
      const int channel = call.source_channel(smaller(tile.channel + at.channel, last_channel));
      const Position in = {tile.image, channel, top + at.row, left + at.col};
      const bool inside = within(in.row, call.in_height) && within(in.col, call.in_width);
      (halo() + cell).store(call.input<Value>(in).load_or_zero(inside));
    }
    for (int cell = threadIdx.x; cell < Taps::kCells; cell += kMaxThreads) {
      const Position at = Taps::locate(cell);
      const int channel = smaller(tile.channel + at.channel, last_channel);
      (taps() + cell).store(call.tap<Config>(channel, tap_row + at.row, tap_col + at.col));
    }
  }

  static SEPCONV_DEVICE void accumulate(Position mine, float (&sums)[kThreadRows]) {
    for (int tap_row = 0; tap_row < kTapRows; ++tap_row) {
      for (int tap_col = 0; tap_col < kTapCols; ++tap_col) {
        const float tap = (taps() + Taps::cell(mine.channel, tap_row, tap_col)).load();
        const int col = mine.col * Config::kColStride + tap_col * Config::kColDilation;
#pragma unroll
        for (int i = 0; i < kThreadRows; ++i) {
          const int row = (mine.row + i) * Config::kRowStride + tap_row * Config::kRowDilation;
          sums[i] += tap * (halo() + Halo::cell(mine.channel, row, col)).load();
        }
      }
    }
  }

  static SEPCONV_DEVICE void run(const Call& call, const Grid& tiles) {
    const Position index = tiles.locate<kChannelsLast>(blockIdx.x);
    const Position tile = {index.image, index.channel * kChannels, index.row * kRows,
                           index.col * kCols};
    Position mine = Threads::locate(threadIdx.x);
    mine.row *= kThreadRows;

    float sums[kThreadRows] = {};
#pragma unroll 1
    for (int tap_row = 0; tap_row < Config::kFilterHeight; tap_row += kTapRows) {
#pragma unroll 1
      for (int tap_col = 0; tap_col < Config::kFilterWidth; tap_col += kTapCols) {
        if (tap_row + tap_col > 0) __syncthreads();  // everyone has read the previous halo
        stage(call, tile, tap_row, tap_col);
        __syncthreads();  // the halo and the taps are complete
        accumulate(mine, sums);
      }
    }

    Position out = {tile.image, tile.channel + mine.channel, tile.row + mine.row,
                    tile.col + mine.col};
    if (out.channel >= call.out_channels || out.col >= call.out_width) return;
    const auto finish = depthwise_epilogue<Config>(call, out.channel);
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i, ++out.row) {
      if (out.row < call.out_height) call.output<Value>(out).store(finish(sums[i]));
    }
  }
};

}  // namespace sepconv
