// Depthwise and pointwise in one launch: the product of product.cuh, with each chunk of its input
// computed as depthwise patches. A tile is a box of outputs, or several whole planes. Threads lie
// along the channels in both layouts, and the intermediate never leaves shared memory. Memory
// bandwidth is the limit on large planes, and instruction issue and tensor cores on wide layers.
#include "product.cuh"
#include "staged_window.cuh"

namespace sepconv {

template <class Config>
class DepthwiseInput {
  using Shape = ProductShape<Config>;
  using Index = typename Config::Index;
  using Window = StagedWindow<Config>;
  using Outputs = Patch<Config>;

 public:
  struct Tiling {
    Grid tiles, patches, slots;  // patches and slots are those of one tile
    WindowLayout window;
    int images, tile_images;
  };
  static constexpr bool kComputes = true;

  SEPCONV_DEVICE DepthwiseInput(const Call& call, const Tiling& tiling)
      : call_(call), tiling_(tiling) {}

  SEPCONV_DEVICE void start_bulk_copy(int counter, const TensorMap& map, Index tile, int chunk,
                                      int stage) const {
    Window(call_, tiling_.window, stage).start_bulk_copy(counter, map, corner(tile, chunk));
  }

  SEPCONV_DEVICE void start_copy(Index tile, int chunk, int stage) const {
    if constexpr (Config::kStagesWindow) {
      const Position first = corner(tile, chunk);
      Window(call_, tiling_.window, stage).start_copy(first, tiling_.images - first.image);
    }
  }

  // All threads that copy call this.
  SEPCONV_DEVICE void compute(Index tile, int chunk, int stage, int intermediate) const {
    constexpr int kPatchThreads = Shape::kChunkChannels / kLanes;
    const u32 items = u32(tiling_.patches.count) * kPatchThreads;
#pragma unroll 1
    for (u32 item = pinned(Shape::copy_thread()); item < items; item += Shape::kCopyThreads) {
      Position at = locate_pixel(tiling_.patches, item / kPatchThreads);
      at = Outputs::first_output({at.image, int(item % kPatchThreads), at.row, at.col});
      Outputs patch;
      if constexpr (Config::kStagesWindow) {
        convolve_window(patch, Window(call_, tiling_.window, stage), at);
      } else {
        convolve_input(patch, corner(tile, chunk), at);
      }
      store(patch, at, intermediate);
    }
  }

  SEPCONV_DEVICE int last_slot() const { return int(tiling_.slots.count) - 1; }

  SEPCONV_DEVICE auto locator(Index tile) const {
    return [this, first = corner(tile, 0)](int slot) {
      const Position at = moved(first, locate_pixel(tiling_.slots, u32(slot)));
      return Pixel{at, bool((slot <= last_slot()) & (at.image < tiling_.images) &
                            (at.row < call_.out_height) & (at.col < call_.out_width))};
    };
  }

 private:
  static constexpr int kLanes = Outputs::kLanes, kRows = Outputs::kRows, kCols = Outputs::kCols;

  SEPCONV_DEVICE Position corner(Index tile, int chunk) const {
    const Position at = locate_pixel(tiling_.tiles, tile);
    return {at.image * tiling_.tile_images, chunk * Shape::kChunkChannels,
            at.row * int(tiling_.slots.rows.value), at.col * int(tiling_.slots.cols.value)};
  }

  template <class Visit>
  static SEPCONV_DEVICE void for_each_sum(Outputs& patch, Visit visit) {
#pragma unroll
    for (int i = 0; i < kRows * kCols * kLanes; ++i) {
      visit(patch.sums[i / (kCols * kLanes)][i % (kCols * kLanes)], i % kLanes);
    }
  }

  static SEPCONV_DEVICE void convolve_window(Outputs& patch, const Window& window, Position at) {
    if constexpr (Config::kDepthwiseBias) {
      float biases[kLanes];
      window.load_biases(at.channel, biases);
      for_each_sum(patch, [&](float& sum, int lane) { sum = biases[lane]; });
    }
    patch.convolve(window.plane(at.image, at.channel), at.row * Config::kRowStride,
                   at.col * Config::kColStride, [&](int lane, int row, int col) {
                     return window.tap(at.channel, lane, row, col);
                   });
  }

  // For windows too large to stage
  SEPCONV_DEVICE void convolve_input(Outputs& patch, Position first, Position at) const {
    at = moved(first, at);
    if ((at.image >= tiling_.images) | (at.channel >= call_.mid_channels)) return;
    const float bias = depthwise_epilogue<Config>(call_, at.channel).bias;
    for_each_sum(patch, [&](float& sum, int) { sum = bias; });
    patch.convolve(call_, at);
  }

  SEPCONV_DEVICE void store(const Outputs& patch, Position at, int intermediate) const {
    const int width = tiling_.slots.cols.value;
    const int slot = (at.image * tiling_.slots.rows.value + at.row) * width + at.col;
    const int first = intermediate + slot * Shape::kInputPitch + at.channel * Shape::kSize;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int line = opaque(first + row * width * Shape::kInputPitch);
      // A lone 16-bit channel is finished two pixels at a time.
      constexpr int kCount = kCols * kLanes % Shape::kWordChannels == 0 ? Shape::kWordChannels : 1;
#pragma unroll
      for (int i = 0; i < kCols * kLanes; i += kCount) {
        const u32 word =
            activate_and_pack<Config, Config::kDepthwiseActivation, kCount>(&patch.sums[row][i])
                .word[0];
#pragma unroll
        for (int j = 0; j < kCount; j += kLanes) {
          write_if(true, line + (i + j) / kLanes * Shape::kInputPitch,
                   Bits<kLanes * Shape::kSize>{{word >> 16 * j}});
        }
      }
    }
  }

  const Call& call_;
  const Tiling& tiling_;
};

template <class Config>
using FusedSeparable = ProductOf<Config, DepthwiseInput<Config>>;

}  // namespace sepconv
