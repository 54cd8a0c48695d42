// Depthwise and pointwise in one launch: the block product, with each chunk of its input computed
// as depthwise patches. The intermediate goes from registers to shared memory and never to global
// memory. Memory bandwidth is the limit while one block covers all output channels; wider layers
// repeat the depthwise stage for each tile of them.
#include "block_product.cuh"
#include "patch.cuh"

namespace sepconv {

template <class Config>
struct DepthwiseInput {
  static constexpr int kRows = Config::kPatchRows, kCols = Config::kPatchCols;

  static SEPCONV_DEVICE void produce(const Call& call, Position at, float (&values)[kRows][kCols]) {
    Patch<Config> patch;
    patch.convolve(call, at);
    patch.finish(call, at.channel);
#pragma unroll
    for (int i = 0; i < kRows * kCols; ++i) {
      values[i / kCols][i % kCols] = patch.sums[i / kCols][i % kCols];
    }
  }
};

template <class Config>
using FusedSeparable = BlockProduct<Config, DepthwiseInput<Config>>;

}  // namespace sepconv
