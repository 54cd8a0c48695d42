// Each thread computes a patch straight from global memory, with no shared memory and no barrier;
// the halo that neighbours share comes from the L1 cache. It takes any strides. Vectors run along
// the columns in NCHW and along the channels in NHWC. Memory bandwidth is the limit while the
// filter is small and the vectors are wide.
#include "patch.cuh"

namespace sepconv {

template <class Config>
struct RegisterDepthwiseDirect {
  using Index = typename Config::Index;
  using Outputs = Patch<Config>;
  using Tiling = Grid;
  static constexpr int kMaxThreads = Config::kThreads, kMinBlocks = Config::kMinBlocks;

  static SEPCONV_DEVICE void run(const Call& call, const Grid& patches) {
    const Index index = Index(blockIdx.x) * blockDim.x + threadIdx.x;
    if (index >= Index(patches.count)) return;
    const Position out = Outputs::first_output(patches.locate<Config::kChannelsLast>(index));
    Outputs patch;
    patch.convolve(call, out);
    patch.finish(call, out.channel);
    patch.store(call, out);
  }
};

}  // namespace sepconv
