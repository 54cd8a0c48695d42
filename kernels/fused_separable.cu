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

  // One address in each row under the patch; its neighbours cover the halo.
  static SEPCONV_DEVICE void prefetch(const Call& call, Position at) {
    const auto plane = input_plane<Config>(call, at.image, call.source_channel(at.channel));
    const int top = at.row * Config::kRowStride, col = at.col * Config::kColStride;
#pragma unroll
    for (int i = 0; i < kRows * smaller(Config::kRowStride, Config::kFilterHeight); ++i) {
      prefetch_if((top + i < plane.height) & (col < plane.width),
                  (plane.origin + (top + i) * plane.row_stride + col * plane.col_stride).address);
    }
  }
};

template <class Config>
using FusedSeparable = BlockProduct<Config, DepthwiseInput<Config>>;

}  // namespace sepconv
