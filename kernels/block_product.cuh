// The pointwise product of a block: tiles of pixels by one tile of output channels, summed over
// chunks of channels. A Source brings each chunk's inputs to shared memory, by copying them or by
// computing a depthwise stage. The copies run kDepth chunks ahead, from one tile into the next, so
// memory stays busy while the block computes and stores. Weights that fit are staged only once.
#pragma once

#include "product_store.cuh"
#include "product_weights.cuh"

namespace sepconv {

template <class Config, class Source>
struct BlockProduct {
  using Shape = ProductShape<Config>;
  using Weights = ProductWeights<Config>;
  using Index = typename Config::Index;
  static constexpr int kMaxThreads = Shape::kThreads, kMinBlocks = Config::kMinBlocks;
  static constexpr int kDepth = Config::kDepth;
  static constexpr bool kCopiesInBulk = Config::kBulkSource || Config::kBulkWeights;

  struct Tiling {
    TensorMap input_map, weight_map;
    i64 tiles;
    Divisor channel_tiles;
    int keeps_weights, stage_bytes;
    int source_memory, stages;  // offsets in shared memory
    typename Source::Tiling source;
  };

  // A place in the block's sequence of chunks, and the buffers that serve it
  struct Cursor {
    Index tile;
    int chunk = 0, stage = 0, weight_stage = 0, parity = 0;

    // Returns whether the tile has more chunks.
    SEPCONV_DEVICE bool advance(int chunks, Index tile_step) {
      stage = stage + 1 == Source::kStages ? 0 : stage + 1;
      weight_stage = weight_stage == kDepth ? 0 : weight_stage + 1;
      parity ^= weight_stage == 0;
      if (!Config::kSingleChunk && ++chunk < chunks) return true;
      chunk = 0;
      tile += tile_step;
      return false;
    }

    SEPCONV_DEVICE int counter() const {
      return Shape::kCounters + weight_stage * Shape::kCounterBytes;
    }

    SEPCONV_DEVICE int inputs(const Tiling& tiling) const {
      return tiling.stages + stage * tiling.stage_bytes;
    }

    SEPCONV_DEVICE int weights(const Tiling& tiling) const {
      return Shape::kWeights + (keeps_weights(tiling) ? chunk : weight_stage) * Shape::kWeightBytes;
    }
  };

  static SEPCONV_DEVICE bool keeps_weights(const Tiling& tiling) {
    return Config::kSingleChunk || tiling.keeps_weights;
  }

  static SEPCONV_DEVICE void run(const Call& call, const Tiling& tiling) {
    u32 first_tile = blockIdx.x;
    const int first_channel = tiling.channel_tiles.peel(first_tile) * Shape::kChannels;
    const Index tiles = tiling.tiles, tile_step = tiling.channel_tiles.divide(gridDim.x);
    const int chunks = u32(call.mid_channels + Shape::kChunkChannels - 1) / Shape::kChunkChannels;
    const auto has_new_weights = [&](const Cursor& at) {
      return !keeps_weights(tiling) || at.tile == first_tile;
    };

    Source source(call, tiling.source, tiling.source_memory);
    Cursor ahead{first_tile}, at{first_tile};
    const bool is_leader = Shape::thread() == Shape::kThreads - kWarpSize;
    const auto start_bulk_copies = [&] {
      if (Config::kBulkSource) {
        source.start_bulk_copy(ahead.counter(), tiling.input_map, ahead.tile, ahead.chunk,
                               ahead.inputs(tiling));
      }
      if (Config::kBulkWeights && has_new_weights(ahead)) {
        Weights::start_bulk_copy(ahead.counter(), tiling.weight_map, first_channel, ahead.chunk,
                                 ahead.weights(tiling));
      }
      close_bulk_round(ahead.counter());
    };
    if constexpr (kCopiesInBulk) {
      if (is_leader) reset_bulk_counters<kDepth + 1>(Shape::kCounters);
    }
    const auto start_copies = [&] {
      if (ahead.tile < tiles) {
        if constexpr (kCopiesInBulk) {
          if (is_leader) start_bulk_copies();
        }
        source.start_copy(ahead.tile, ahead.chunk, ahead.inputs(tiling));
        if (!Config::kBulkWeights && has_new_weights(ahead)) {
          Weights::start_copy(call, first_channel, ahead.chunk, ahead.weights(tiling));
        }
        ahead.advance(chunks, tile_step);
      }
      close_copy_group();
    };
#pragma unroll 1
    for (int i = 0; i < kDepth; ++i) start_copies();
    Weights::stage_biases(call, first_channel);

#pragma unroll 1
    while (at.tile < tiles) {
      const Index tile = at.tile;
      WarpProduct<Config> warp;
#pragma unroll 1
      do {
        wait_for_copy_groups<kDepth - 1>();
        if constexpr (kCopiesInBulk) {
          if (is_leader) wait_for_bulk_round(at.counter(), at.parity);
        }
        if (!Config::kBulkWeights && has_new_weights(at)) Weights::prepare(at.weights(tiling));
        __syncthreads();  // this chunk has arrived, and the buffers of the last one are free
        const int inputs = source.produce(tile, at.chunk, at.inputs(tiling));
        if (at.chunk == 0) warp.begin_with_biases();
        warp.add(inputs, source.last_slot(), at.weights(tiling), start_copies);
      } while (at.advance(chunks, tile_step));
      ProductStore<Config>::run(call, first_channel, warp, source.locator(tile));
    }
  }
};

}  // namespace sepconv
