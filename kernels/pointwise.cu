// A pointwise layer is the block product with its input copied as it is. On tensor cores memory
// bandwidth is the limit for narrow layers; on CUDA cores, and for wide layers, arithmetic is.
#include "block_product.cuh"
#include "patch.cuh"

namespace sepconv {

template <class Config>
struct CopiedInput {
  static constexpr int kCols = Config::kPatchCols;

  static SEPCONV_DEVICE void produce(const Call& call, Position at, float (&values)[1][kCols]) {
    Line<kCols, 0, Config::kLoadVector, 1> line;
    line.load(input_plane<Config>(call, at.image, at.channel), at.row, at.col);
#pragma unroll
    for (int col = 0; col < kCols; ++col) values[0][col] = line.at(col, 0);
  }

  static SEPCONV_DEVICE void prefetch(const Call& call, Position at) {
    prefetch_if(true, call.input<typename Config::Value>(at).address);
  }
};

template <class Config>
using Pointwise = BlockProduct<Config, CopiedInput<Config>>;

}  // namespace sepconv
