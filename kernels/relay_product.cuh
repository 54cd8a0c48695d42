// A pointwise product for wide layers on Hopper. Some warpgroups only copy, or compute a depthwise
// stage, and hand each chunk to those that multiply through a ring of buffers. No barrier holds the
// groups in step, so the tensor cores work for one while another waits for its operands. They are
// the limit, together with each tile's stores.
#pragma once

#include "product_schedule.cuh"
#include "product_store.cuh"

namespace sepconv {

template <class Config, class Source>
struct RelayProduct {
  using Shape = ProductShape<Config>;
  using Schedule = ProductSchedule<Config, Source>;
  using Tiling = typename Schedule::Tiling;
  using Cursor = typename Schedule::Cursor;
  // Groups whose copies block take turns at chunks, so that one's wait overlaps another's work.
  static constexpr u32 kTurns = Config::kCopyTurns;
  static constexpr int kMaxThreads = Shape::kThreads + kTurns * Shape::kCopyThreads;
  static constexpr int kMinBlocks = Config::kMinBlocks;
  static constexpr int kBuffers = Config::kDepth + 1, kPair = Config::kPairedBlocks;
  static constexpr int kStages = Config::kStages;
  static_assert(kTurns <= kBuffers);  // or a group could miss a whole round of a counter
  static_assert(Config::kBulkWeights && (Source::kComputes || kStages == kBuffers));
  static_assert(2 * kBuffers + Source::kComputes * kStages <= Shape::kMostCounters);

  static SEPCONV_DEVICE void run(const Call& call, const Tiling& tiling) {
    if (threadIdx.x == 0) {
      reset_counters<kBuffers>(Cursor{}.counter(), 1 + kFillers);
      reset_counters<kBuffers>(release_counter({}), kPair * kReleasers);
      if constexpr (Source::kComputes) reset_counters<kStages>(stage_counter({}), 1);
    }
    sync_blocks<kPair>();  // the counters are ready
    if (threadIdx.x < Shape::kThreads) {
      take_registers<Config::kProductRegisters>();
      multiply(call, tiling);
    } else {
      give_registers<Config::kCopyRegisters>();
      if (kFillers > 0 || Shape::is_leader()) supply(call, tiling);
    }
  }

 private:
  // The threads that arrive for a chunk's inputs, besides the leader
  static constexpr int kFillers =
      Source::kComputes || !Config::kBulkSource ? Shape::kCopyThreads : 0;
  // Where threads write the inputs, racecheck does not accept one lane's arrival for its warp.
  static constexpr int kReleasers = kFillers > 0 ? Shape::kThreads : Shape::kThreads / kWarpSize;

  static SEPCONV_DEVICE void release(const Cursor& at) {
    if constexpr (kFillers > 0) {
#pragma unroll
      for (int block = 0; block < kPair; ++block)
        arrive_in_block<kPair>(block, release_counter(at));
    } else {
      __syncwarp();  // every lane has read the chunk
      if (Shape::lane() < kPair) arrive_in_block<kPair>(Shape::lane(), release_counter(at));
    }
  }

  // Its round ends when every warp has read the chunk.
  static SEPCONV_DEVICE int release_counter(const Cursor& at) {
    return at.counter() + kBuffers * Shape::kCounterBytes;
  }

  static SEPCONV_DEVICE int stage_counter(const Cursor& at) {
    return Shape::kCounters + (2 * kBuffers + at.stage) * Shape::kCounterBytes;
  }

  static SEPCONV_DEVICE void supply(const Call& call, const Tiling& tiling) {
    const Schedule schedule(call, tiling);
    const Source source(call, tiling.source);
    Cursor at = schedule.start(), ahead = at;
    const auto start_stage = [&] {
      if (schedule.has_work(ahead)) {
        if (Config::kBulkSource && Shape::is_leader()) {
          schedule.start_bulk_source(source, ahead, stage_counter(ahead));
          arrive(stage_counter(ahead));
        }
        source.start_copy(ahead.tile, ahead.chunk, schedule.stage(ahead));
        schedule.advance(ahead);
      }
      close_copy_group();
    };
#pragma unroll 1
    for (int i = 1; Source::kComputes && i < kStages; ++i) start_stage();

    const auto wait_for_buffer = [&] { wait_for_round(release_counter(at), at.parity ^ 1); };
#pragma unroll 1
    for (u32 turn = threadIdx.x / Shape::kCopyThreads; schedule.has_work(at);
         schedule.advance(at)) {
      if (turn++ % kTurns != 0) continue;
      wait_for_buffer();
      if (Shape::is_leader()) {
        if (!Source::kComputes) schedule.start_bulk_source(source, at, at.counter());
        schedule.start_bulk_weights(at);
        arrive(at.counter());
      }
      if constexpr (Source::kComputes) {
        wait_for_copy_groups<kStages - 2>();
        sync_threads<Shape::kCopyThreads>(Shape::kCopyBarrier);  // the previous stage is free
        start_stage();
        if (Config::kBulkSource) wait_for_round(stage_counter(at), at.stage_parity);
        source.compute(at.tile, at.chunk, schedule.stage(at), schedule.inputs(at));
        arrive(at.counter());
      } else if constexpr (!Config::kBulkSource) {
        source.start_copy(at.tile, at.chunk, schedule.stage(at));
        if constexpr (Source::kCopiesInBackground) {
          arrive_after_copies(at.counter());
        } else {
          arrive(at.counter());
        }
      }
    }
    // The block must outlive its copies, and its partner's arrivals.
#pragma unroll 1
    for (int i = 0; i < kBuffers; ++i, schedule.advance(at)) wait_for_buffer();
  }

  static SEPCONV_DEVICE void multiply(const Call& call, const Tiling& tiling) {
    const Schedule schedule(call, tiling);
    const Source source(call, tiling.source);
    ProductWeights<Config>::stage_biases(call, schedule.first_channel());
    sync_threads<Shape::kThreads>(Shape::kBiasBarrier);  // the biases are staged
    Cursor at = schedule.start();
#pragma unroll 1
    while (schedule.has_work(at)) {
      const auto tile = at.tile;
      WarpProduct<Config> warp;
      warp.begin_with_biases();
#pragma unroll 1
      do {
        wait_for_round(at.counter(), at.parity);
        warp.add(schedule.inputs(at), source.last_slot(), schedule.weights(at), [] {});
        release(at);
      } while (schedule.advance(at));
      ProductStore<Config>::run(call, schedule.first_channel(), warp, source.locator(tile));
    }
  }
};

}  // namespace sepconv
