// Both gradients of a depthwise layer, from the windows of window_ring.cuh: a box of inputs, and
// the output gradients that they reach. The filter's sums stay in registers from box to box.
// Instruction issue is the limit wherever memory bandwidth is not.
#include "gradient_patch.cuh"
#include "window_ring.cuh"

namespace sepconv {

template <class Config>
struct RegisterGradientRing {
  using Inputs = GradientPatch<Config>;
  using Sums = FilterSums<Config>;
  static constexpr int kMaxThreads = Config::kMaxThreads, kMinBlocks = Config::kMinBlocks;
  static constexpr int kLanes = Config::kPatchLanes, kSlabThreads = Config::kSlabThreads;

  struct Tiling {
    TensorMap input_map, gradient_map;
    RingLayout ring;
    RingWindow inputs, gradients;
    Strides input_gradient;
  };

  // The first output that the inputs from `at` on reach
  static SEPCONV_DEVICE Position first_output(const Call& call, Position at) {
    return {at.image, at.channel, Inputs::Rows::window_start(at.row, call.pad_top, 0),
            Inputs::Cols::window_start(at.col, call.pad_left, 0)};
  }

  static SEPCONV_DEVICE void run(const Call& call, const Tiling& tiling) {
    const WindowRing<Config> ring(tiling.ring);
    const auto start_copies = [&](int counter, int stage, Position corner) {
      tiling.inputs.start_copy(counter, stage, tiling.input_map, corner);
      tiling.gradients.start_copy(counter, stage, tiling.gradient_map, first_output(call, corner));
    };
    const Position lead = first_output(call, {});
    Sums filter;
    ring.run(call, start_copies, [&](int stage, Position at) {
      const int channel = pinned(ring.mine.channel);
      Inputs patch;
      patch.compute(
          call, ring.mine.row, ring.mine.col, 0, ring.plane(tiling.inputs, stage), 0,
          [&](int) { return ring.plane(tiling.gradients, stage, -lead.row, -lead.col); }, 0,
          [&](int, int tap) { return transposed_tap<Config>(channel, tap); }, filter);
      patch.store(call, tiling.input_gradient, at);
    });

    filter.store_partial(
        call, ring.split, ring.channels / kLanes, tiling.ring.patches.count, kSlabThreads,
        [&](int team) { return typename Sums::Team{team, ring.first_channel + team * kLanes, 0}; });
  }
};

}  // namespace sepconv
