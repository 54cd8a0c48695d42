// Patches from the windows of window_ring.cuh. Instruction issue is the limit wherever memory
// bandwidth is not.
#include "window_ring.cuh"

namespace sepconv {

template <class Config>
struct RegisterDepthwiseRing {
  static constexpr int kMaxThreads = Config::kMaxThreads, kMinBlocks = Config::kMinBlocks;

  struct Tiling {
    TensorMap input_map;
    RingLayout ring;
    RingWindow inputs;
  };

  static SEPCONV_DEVICE void run(const Call& call, const Tiling& tiling) {
    const WindowRing<Config> ring(tiling.ring);
    const auto start_copy = [&](int counter, int stage, Position corner) {
      corner.row = corner.row * Config::kRowStride - call.pad_top;
      corner.col = corner.col * Config::kColStride - call.pad_left;
      tiling.inputs.start_copy(counter, stage, tiling.input_map, corner);
    };
    ring.run(call, start_copy, [&](int stage, Position out) {
      Patch<Config> patch;
      patch.convolve(ring.plane(tiling.inputs, stage), ring.mine.row * Config::kRowStride,
                     ring.mine.col * Config::kColStride,
                     transposed_filters<Config>(pinned(ring.mine.channel)));
      patch.finish(call, out.channel);
      patch.store(call, out);
    });
  }
};

}  // namespace sepconv
