// A block's way through a pointwise product: tiles of pixels by one tile of output channels, summed
// over chunks of channels. A Source brings each chunk's inputs to shared memory, by copying them or
// by computing a depthwise stage. Weights that fit are staged only once.
#pragma once

#include "product_weights.cuh"

namespace sepconv {

template <class Config, class Source>
class ProductSchedule {
  using Shape = ProductShape<Config>;
  using Weights = ProductWeights<Config>;
  using Index = typename Config::Index;

 public:
  struct Tiling {
    TensorMap input_map, weight_map;
    i64 tiles;
    Divisor channel_tiles;
    int keeps_weights, stage_bytes, intermediate_bytes;
    int intermediates, stages;  // offsets in shared memory
    typename Source::Tiling source;
  };

  // A place in the block's sequence of chunks, and the buffers that serve it
  struct Cursor {
    Index tile;
    int chunk = 0, stage = 0, buffer = 0;
    int stage_parity = 0, parity = 0;  // of the laps through the stages and the buffers

    // Its round ends when the chunk has arrived.
    SEPCONV_DEVICE int counter() const { return Shape::kCounters + buffer * Shape::kCounterBytes; }
  };

  SEPCONV_DEVICE ProductSchedule(const Call& call, const Tiling& tiling) : tiling_(tiling) {
    // The blocks of a pair take neighbouring tiles of pixels for the same channels.
    u32 pair = blockIdx.x / Config::kPairedBlocks;
    first_channel_ = tiling.channel_tiles.peel(pair) * Shape::kChannels;
    first_tile_ = pair * Config::kPairedBlocks + blockIdx.x % Config::kPairedBlocks;
    tile_step_ = tiling.channel_tiles.divide(gridDim.x);
    chunks_ = u32(call.mid_channels + Shape::kChunkChannels - 1) / Shape::kChunkChannels;
  }

  SEPCONV_DEVICE int first_channel() const { return first_channel_; }
  SEPCONV_DEVICE Cursor start() const { return {first_tile_}; }
  SEPCONV_DEVICE bool has_work(const Cursor& at) const { return at.tile < Index(tiling_.tiles); }

  // Returns whether the tile has more chunks.
  SEPCONV_DEVICE bool advance(Cursor& at) const {
    at.stage = at.stage + 1 == Config::kStages ? 0 : at.stage + 1;
    at.stage_parity ^= at.stage == 0;
    at.buffer = at.buffer == Config::kDepth ? 0 : at.buffer + 1;
    at.parity ^= at.buffer == 0;
    if (!Config::kSingleChunk && ++at.chunk < chunks_) return true;
    at.chunk = 0;
    at.tile += tile_step_;
    return false;
  }

  // Where the source's copies go
  SEPCONV_DEVICE int stage(const Cursor& at) const {
    return tiling_.stages + at.stage * tiling_.stage_bytes;
  }

  // What the product reads
  SEPCONV_DEVICE int inputs(const Cursor& at) const {
    if (!Source::kComputes) return stage(at);
    return tiling_.intermediates + (Shape::kIsRelay ? at.buffer * tiling_.intermediate_bytes : 0);
  }

  SEPCONV_DEVICE int weights(const Cursor& at) const {
    return Shape::kWeights + (keeps_weights() ? at.chunk : at.buffer) * Shape::kWeightBytes;
  }

  SEPCONV_DEVICE bool has_new_weights(const Cursor& at) const {
    return !keeps_weights() || at.tile == first_tile_;
  }

  // One thread calls these.
  SEPCONV_DEVICE void start_bulk_source(const Source& source, const Cursor& at, int counter) const {
    if (Config::kBulkSource) {
      source.start_bulk_copy(counter, tiling_.input_map, at.tile, at.chunk, stage(at));
    }
  }

  SEPCONV_DEVICE void start_bulk_weights(const Cursor& at) const {
    if (Config::kBulkWeights && has_new_weights(at)) {
      Weights::start_bulk_copy(at.counter(), tiling_.weight_map, first_channel_, at.chunk,
                               weights(at));
    }
  }

 private:
  SEPCONV_DEVICE bool keeps_weights() const {
    return Config::kSingleChunk || tiling_.keeps_weights;
  }

  const Tiling& tiling_;
  int first_channel_, chunks_;
  u32 first_tile_;
  Index tile_step_;
};

}  // namespace sepconv
