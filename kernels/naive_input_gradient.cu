// One thread computes the gradient of one input straight from global memory, for any strides. It
// tries every tap, so the index arithmetic is the limit.
#include "call.cuh"

namespace sepconv {

template <class Config>
struct NaiveInputGradient {
  using Value = typename Config::Value;
  using Index = typename Config::Index;
  using Tiling = Grid;
  static constexpr int kMaxThreads = Config::kThreads, kMinBlocks = 1;

  // The output that a tap takes an input to, or -1
  template <int kStride, int kDilation>
  static SEPCONV_DEVICE int output_of(int padded_input, int tap, int outputs) {
    const int reach = padded_input - tap * kDilation;
    return reach % kStride == 0 && within(reach / kStride, outputs) ? reach / kStride : -1;
  }

  static SEPCONV_DEVICE void run(const Call& call, const Grid& inputs) {
    const Index index = Index(blockIdx.x) * blockDim.x + threadIdx.x;
    if (index >= Index(inputs.count)) return;
    const Position in = inputs.locate<Config::kChannelsLast>(index);
    const int multiplier = call.multiplier.value;
    Sum<Value> sum = 0;
    for (int channel = in.channel * multiplier; channel < (in.channel + 1) * multiplier;
         ++channel) {
      for (int tap_row = 0; tap_row < Config::kFilterHeight; ++tap_row) {
        const int row = output_of<Config::kRowStride, Config::kRowDilation>(
            in.row + call.pad_top, tap_row, call.out_height);
        for (int tap_col = 0; row >= 0 && tap_col < Config::kFilterWidth; ++tap_col) {
          const int col = output_of<Config::kColStride, Config::kColDilation>(
              in.col + call.pad_left, tap_col, call.out_width);
          if (col < 0) continue;
          sum += call.output<Value>({in.image, channel, row, col}).load() *
                 call.tap<Config>(channel, tap_row, tap_col);
        }
      }
    }
    (Global<Value>{call.data.input_gradient} + index).store(sum);
  }
};

}  // namespace sepconv
