// The weight and bias gradients. A few threads share each one, and add their slices in a fixed
// order. With kHasPartialSums they add up what another kernel left. Otherwise they go through the
// products one by one. They also do that when the partial sums add up to NaN: the other kernel
// multiplies by zeros beyond the edges, so it makes a NaN even of an Inf that the tap never meets.
#include "call.cuh"

namespace sepconv {

template <class Config>
struct FilterGradient {
  using Value = typename Config::Value;
  using Index = typename Config::Index;
  using Real = Sum<Value>;
  static constexpr int kMaxThreads = Config::kThreads, kMinBlocks = 1;
  static constexpr int kTaps = Config::kFilterHeight * Config::kFilterWidth;
  static constexpr int kInFlight = 8;

  struct Tiling {
    Grid outputs;  // of one channel
    Strides weight_gradient;
    Divisor block_sums;  // how many gradients a block computes
    int splits;
  };

  // The bias counts as one more tap, whose input is 1.
  static SEPCONV_DEVICE Real product(const Call& call, Position out, u32 tap, bool wanted) {
    const int row = tap / Config::kFilterWidth * Config::kRowDilation - call.pad_top;
    const int col = tap % Config::kFilterWidth * Config::kColDilation - call.pad_left;
    const Position in = {out.image, call.source_channel(out.channel),
                         out.row * Config::kRowStride + row, out.col * Config::kColStride + col};
    const bool is_bias = tap == kTaps;
    const bool meets = within(in.row, call.in_height) & within(in.col, call.in_width) & !is_bias;
    const Real input = call.input<Value>(in).load_or_zero(wanted & meets);
    return call.output<Value>(out).load_or_zero(wanted & (meets | is_bias)) * (is_bias ? 1 : input);
  }

  static SEPCONV_DEVICE Real sum_products(const Call& call, const Grid& outputs, int channel,
                                          int tap, int slice, int slices) {
    Real sum = 0;  // the loop stops once this is NaN
#pragma unroll 1
    for (Index first = slice; first < Index(outputs.count) && sum == sum;
         first += kInFlight * slices) {
#pragma unroll(Config::kHasPartialSums ? 2 : kInFlight)
      for (int i = 0; i < kInFlight; ++i) {
        const Index index = first + i * slices;
        Position out = outputs.locate<false>(index);
        out.channel = channel;
        sum += product(call, out, tap, index < Index(outputs.count));
      }
    }
    return sum;
  }

  static SEPCONV_DEVICE void run(const Call& call, const Tiling& tiling) {
    constexpr int kFirst = Config::kWeightGradient ? 0 : kTaps;
    constexpr u32 kCells = kTaps + Config::kBiasGradient - kFirst;
    u32 slice = threadIdx.x;
    const int place = tiling.block_sums.peel(slice), block_sums = tiling.block_sums.value;
    const int slices = tiling.block_sums.divide(blockDim.x);
    const u64 index = u64(blockIdx.x) * block_sums + place, count = u64(call.out_channels) * kCells;
    const int channel = index / kCells, tap = kFirst + index % kCells;

    const auto add_slices = [&](int round, Real mine, bool wanted) {
      const Shared<Real> sums = Shared<Real>{0} + round * Config::kThreads;
      (sums + threadIdx.x).store(mine);
      __syncthreads();  // every slice is there
      Real total = 0;
#pragma unroll 4
      for (int i = 0; wanted && i < slices; ++i) total += (sums + (i * block_sums + place)).load();
      return total;
    };

    Real sum = 0;
    bool needs_products = index < count;
    if constexpr (Config::kHasPartialSums) {
      const Global<float> partial = Global<float>{call.data.partial_sums} + index;
#pragma unroll 1
      for (int first = slice; first < tiling.splits; first += kInFlight * slices) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const int split = first + i * slices;
          sum += (partial + split * count).load_or_zero((index < count) & (split < tiling.splits));
        }
      }
      const Real total = add_slices(1, sum, true);
      needs_products = total != total;
    }
    if (needs_products) sum = sum_products(call, tiling.outputs, channel, tap, slice, slices);
    const Real total = add_slices(0, sum, slice == 0);

    if (slice > 0 || index >= count) return;
    const Position at = {channel, 0, tap / Config::kFilterWidth, tap % Config::kFilterWidth};
    const auto weight = Global<Value>{call.data.weight_gradient} + tiling.weight_gradient.of(at);
    (tap == kTaps ? Global<Value>{call.data.bias_gradient} + channel : weight).store(total);
  }
};

}  // namespace sepconv
