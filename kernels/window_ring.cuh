// NHWC, on Hopper. A block keeps to one slab of channels, and goes through boxes that hold a patch
// for each of its threads. Bulk copies bring the windows under the next boxes to a ring of stages,
// with zeros as padding. So a patch neither waits for global memory nor checks a load's bounds.
#pragma once

#include "filters.cuh"
#include "patch.cuh"

namespace sepconv {

struct RingLayout {
  Grid boxes, patches;  // the patches of one box
  Position end;         // of all that the patches cover
  Divisor slabs;
  int splits;  // the blocks of one slab
  int box_images;
  int stage_bytes;
  int first_stage, counters;  // offsets in shared memory
};

// What one bulk copy brings to a stage
struct RingWindow {
  int offset, bytes;
  int image_pitch, row_pitch;  // in elements

  SEPCONV_DEVICE void start_copy(int counter, int stage, const TensorMap& map,
                                 Position corner) const {
    copy_box_async(counter, stage + offset, bytes, map,
                   {corner.channel, corner.col, corner.row, corner.image});
  }
};

template <class Config>
class WindowRing {
  using Value = typename Config::Value;
  static constexpr int kLanes = Config::kPatchLanes, kSlabThreads = Config::kSlabThreads;
  static constexpr int kSlabChannels = kSlabThreads * kLanes, kStages = Config::kStages;

 public:
  u32 split = blockIdx.x;
  int first_channel, channels;
  Position mine;  // this thread's patch, from a box's corner

  SEPCONV_DEVICE explicit WindowRing(const RingLayout& layout) : layout_(layout) {
    first_channel = layout.slabs.peel(split) * kSlabChannels;
    channels = smaller(kSlabChannels, layout.end.channel - first_channel);
    const Position patch = locate_pixel(layout.patches, threadIdx.x / kSlabThreads);
    mine = {patch.image, int(threadIdx.x % kSlabThreads) * kLanes, patch.row * Config::kPatchRows,
            patch.col * Config::kPatchCols};
  }

  // This thread's channels of a window, in which row 0 and column 0 lie at `top` and `left`
  SEPCONV_DEVICE auto plane(const RingWindow& window, int stage, int top = 0, int left = 0) const {
    const int origin = mine.image * window.image_pitch + top * window.row_pitch +
                       left * kSlabChannels + mine.channel;
    return Plane<Shared<Value>, true>{Shared<Value>{stage + window.offset} + origin,
                                      window.row_pitch, kSlabChannels};
  }

  // The whole block calls this. One thread runs start_copies(counter, stage, corner) for each box,
  // and each thread compute(stage, place) for its patch. The filters are staged at offset 0.
  template <class StartCopies, class Compute>
  SEPCONV_DEVICE void run(const Call& call, StartCopies start_copies, Compute compute) const {
    const u32 boxes = layout_.boxes.count;
    const auto fill = [&](int stage, u32 box) {
      if (box >= boxes) return;
      start_copies(counter(stage), offset(stage), corner(box));
      arrive(counter(stage));
    };
    const auto fill_ring = [&] {
      if (threadIdx.x != 0) return;
      reset_counters<kStages>(layout_.counters, 1);
#pragma unroll 1
      for (int stage = 0; stage < kStages; ++stage) fill(stage, split + stage * layout_.splits);
    };
    stage_filters<Config, Config::kTapsInFlight>(call, first_channel, channels,
                                                 transposed_tap<Config>, fill_ring);
    __syncthreads();  // the filters and the counters are ready

    int stage = 0, parity = 0;
#pragma unroll 1
    for (u32 box = split; box < boxes; box += layout_.splits) {
      const Position at = moved(corner(box), mine), end = layout_.end;
      wait_for_round(counter(stage), parity);
      if ((at.image < end.image) & (at.channel < end.channel) & (at.row < end.row) &
          (at.col < end.col)) {
        compute(offset(stage), at);
      }
      __syncthreads();  // the stage is free
      if (threadIdx.x == 0) fill(stage, box + kStages * layout_.splits);
      stage = stage + 1 == kStages ? 0 : stage + 1;
      parity ^= stage == 0;
    }
  }

 private:
  SEPCONV_DEVICE int counter(int stage) const { return layout_.counters + 8 * stage; }

  SEPCONV_DEVICE int offset(int stage) const {
    return layout_.first_stage + stage * layout_.stage_bytes;
  }

  SEPCONV_DEVICE Position corner(u32 box) const {
    const Grid& patches = layout_.patches;
    const Position at = locate_pixel(layout_.boxes, box);
    return {at.image * layout_.box_images, first_channel,
            at.row * int(patches.rows.value) * Config::kPatchRows,
            at.col * int(patches.cols.value) * Config::kPatchCols};
  }

  const RingLayout& layout_;
};

}  // namespace sepconv
