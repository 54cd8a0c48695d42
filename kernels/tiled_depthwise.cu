// A block owns a box of outputs. It stages their inputs, halo and zero padding included, in shared
// memory, so the inner loop has no bounds checks. A thread owns a few outputs of one column. In
// NHWC it owns them in several neighbouring channels, its lanes, so that each access is a vector.
// Reads of shared memory are the limit: neighbouring columns never share one.
//
// Under a dilated filter, a box takes outputs that lie a dilation apart, since only those have
// inputs in common. A filter whose halo does not fit is applied one block of taps at a time.
#include "axis.cuh"
#include "epilogue.cuh"

namespace sepconv {

// Numbers the cells of a box so that neighbouring threads touch neighbouring global memory.
template <bool kChannelsLast, int kChannels, int kRows, int kCols>
struct Cells {
  static constexpr int kCells = kChannels * kRows * kCols;

  static SEPCONV_DEVICE Position locate(u32 cell) {
    if (kChannelsLast) {
      return {0, int(cell % kChannels), int(cell / (kChannels * kCols)),
              int(cell / kChannels % kCols)};
    }
    return {0, int(cell / (kRows * kCols)), int(cell / kCols % kRows), int(cell % kCols)};
  }

  static SEPCONV_DEVICE int cell(int channel, int row, int col) {
    return kChannelsLast ? (row * kCols + col) * kChannels + channel
                         : (channel * kRows + row) * kCols + col;
  }
};

// The rows or the columns of a box. Its outputs lie kStep apart, and so do the cells of its halo.
template <int kOutputs, int kTaps, int kStride, int kDilation, int kStep>
struct BoxAxis {
  static_assert(kDilation % kStep == 0);
  static constexpr int kTapCells = kDilation / kStep;
  static constexpr int kHaloCells = (kOutputs - 1) * kStride + (kTaps - 1) * kTapCells + 1;

  static SEPCONV_DEVICE int first_output(u32 box) {
    return first_interleaved<kOutputs, kStep>(box);
  }

  static SEPCONV_DEVICE int input(int output, int tap) {
    return output * kStride + tap * kDilation;
  }

  static SEPCONV_DEVICE int halo_cell(int output, int tap) {
    return output * kStride + tap * kTapCells;
  }
};

template <class Config>
struct TiledDepthwise {
  using Value = typename Config::Value;
  using Tiling = Grid;
  static constexpr bool kChannelsLast = Config::kChannelsLast;
  static constexpr int kChannels = Config::kTileChannels;
  static constexpr int kRows = Config::kTileRows, kCols = Config::kTileCols;
  static constexpr int kRowStep = Config::kRowStep, kColStep = Config::kColStep;
  static constexpr int kThreadRows = Config::kThreadRows, kLanes = Config::kLanes;
  static constexpr int kTapRows = Config::kTapRows, kTapCols = Config::kTapCols;
  static constexpr int kLoadVector = Config::kLoadVector, kRunRows = Config::kRunRows;

  using Rows = BoxAxis<kRows, kTapRows, Config::kRowStride, Config::kRowDilation, kRowStep>;
  using Cols = BoxAxis<kCols, kTapCols, Config::kColStride, Config::kColDilation, kColStep>;
  using Threads = Cells<kChannelsLast, kChannels / kLanes, kRows / kThreadRows, kCols>;
  using Halo = Cells<kChannelsLast, kChannels, Rows::kHaloCells, Cols::kHaloCells>;
  using Runs = Cells<kChannelsLast, kChannels / kLoadVector, ceil_div(Rows::kHaloCells, kRunRows),
                     Cols::kHaloCells>;
  // Taps are read in the weight's order. The spare channels spread their writes over the banks.
  using Weights = Cells<false, kChannels, kTapRows, kTapCols>;
  using Taps = Cells<true, kChannels + kLanes, kTapRows, kTapCols>;

  static constexpr int kMaxThreads = Threads::kCells, kMinBlocks = Config::kMinBlocks;
  static_assert(kRows % kThreadRows == 0);
  static_assert(kChannels % kLanes == 0 && kChannels % kLoadVector == 0);
  static_assert(kChannelsLast || kLanes * kLoadVector == 1);
  static_assert(Config::kFilterHeight % kTapRows == 0 && Config::kFilterWidth % kTapCols == 0);

  static SEPCONV_DEVICE Shared<Value> halo() { return {0}; }
  static SEPCONV_DEVICE Shared<float> taps() {
    return {ceil_div(Halo::kCells * sizeof(Value), kVectorBytes) * kVectorBytes};
  }

  // A thread copies runs down a column, so it works out one address for several loads.
  static SEPCONV_DEVICE void stage_halo(const Call& call, Position corner) {
    constexpr int kBytes = kLoadVector * sizeof(Value);
#pragma unroll 1
    for (int run = threadIdx.x; run < Runs::kCells; run += kMaxThreads) {
      const Position index = Runs::locate(run);
      const Position at = {0, index.channel * kLoadVector, index.row * kRunRows, index.col};
      const int channel = corner.channel + at.channel;
      const Position in = {corner.image, call.source_channel(channel),
                           corner.row + at.row * kRowStep, corner.col + at.col * kColStep};
      const bool has_column = channel < call.out_channels && within(in.col, call.in_width);
      const int height = has_column ? call.in_height : 0;

      Global<Value> source = call.input<Value>(in);
      Bits<kBytes> values[kRunRows];
#pragma unroll
      for (int i = 0; i < kRunRows; ++i) {
        values[i] = read_or_zero<kBytes>(within(in.row + i * kRowStep, height), source.address);
        source = source + call.strides.input.row * kRowStep;
      }
#pragma unroll
      for (int i = 0; i < kRunRows; ++i) {
        const bool in_halo = Rows::kHaloCells % kRunRows == 0 || at.row + i < Rows::kHaloCells;
        write_if(in_halo, (halo() + Halo::cell(at.channel, at.row + i, at.col)).address, values[i]);
      }
    }
  }

  // From the last thread down, since those have the fewest runs to wait for.
  static SEPCONV_DEVICE void stage_taps(const Call& call, Position first) {
#pragma unroll 4
    for (int cell = kMaxThreads - 1 - threadIdx.x; cell < Weights::kCells; cell += kMaxThreads) {
      const Position at = Weights::locate(cell);
      const int channel = smaller(first.channel + at.channel, call.out_channels - 1);
      const float tap = call.tap<Config>(channel, first.row + at.row, first.col + at.col);
      (taps() + Taps::cell(at.channel, at.row, at.col)).store(tap);
    }
  }

  // A column of taps is unrolled, so an input that several of them need is read once.
  static SEPCONV_DEVICE void accumulate(Position mine, float (&sums)[kThreadRows][kLanes]) {
    const Shared<Value> inputs = halo() + Halo::cell(mine.channel, Rows::halo_cell(mine.row, 0),
                                                     Cols::halo_cell(mine.col, 0));
#pragma unroll 1
    for (int tap_col = 0; tap_col < kTapCols; ++tap_col) {
#pragma unroll
      for (int tap_row = 0; tap_row < kTapRows; ++tap_row) {
        float tap[kLanes], input[kLanes];
        (taps() + Taps::cell(mine.channel, tap_row, tap_col)).template load<kLanes>(tap);
#pragma unroll
        for (int i = 0; i < kThreadRows; ++i) {
          const int cell = Halo::cell(0, Rows::halo_cell(i, tap_row), Cols::halo_cell(0, tap_col));
          (inputs + cell).template load<kLanes>(input);
#pragma unroll
          for (int lane = 0; lane < kLanes; ++lane) sums[i][lane] += tap[lane] * input[lane];
        }
      }
    }
  }

  static SEPCONV_DEVICE void store(const Call& call, Position out,
                                   float (&sums)[kThreadRows][kLanes]) {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto finish = depthwise_epilogue<Config>(call, out.channel + lane);
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) sums[i][lane] = finish(sums[i][lane]);
    }
    Global<Value> target = call.output<Value>(out);
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      target.template store<kLanes>(sums[i], out.row + i * kRowStep < call.out_height);
      target = target + call.strides.output.row * kRowStep;
    }
  }

  static SEPCONV_DEVICE void run(const Call& call, const Grid& boxes) {
    const Position index = boxes.locate<kChannelsLast>(blockIdx.x);
    const Position box = {index.image, index.channel * kChannels, Rows::first_output(index.row),
                          Cols::first_output(index.col)};
    Position mine = Threads::locate(threadIdx.x);
    mine.channel *= kLanes;
    mine.row *= kThreadRows;
    const Position out = {box.image, box.channel + mine.channel, box.row + mine.row * kRowStep,
                          box.col + mine.col * kColStep};
    const bool has_outputs =
        out.channel < call.out_channels && out.row < call.out_height && out.col < call.out_width;

    float sums[kThreadRows][kLanes] = {};
#pragma unroll 1
    for (int tap_row = 0; tap_row < Config::kFilterHeight; tap_row += kTapRows) {
#pragma unroll 1
      for (int tap_col = 0; tap_col < Config::kFilterWidth; tap_col += kTapCols) {
        if (tap_row + tap_col > 0) __syncthreads();  // everyone has read the previous halo
        stage_halo(call, {box.image, box.channel, Rows::input(box.row, tap_row) - call.pad_top,
                          Cols::input(box.col, tap_col) - call.pad_left});
        stage_taps(call, {0, box.channel, tap_row, tap_col});
        __syncthreads();  // the halo and the taps are complete
        if (has_outputs) accumulate(mine, sums);
      }
    }
    if (has_outputs) store(call, out, sums);
  }
};

}  // namespace sepconv
