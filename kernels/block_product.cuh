// A pointwise product whose threads all copy, multiply and store, with a barrier at each chunk. The
// copies run kDepth chunks ahead, from one tile into the next, so memory stays busy while the block
// computes and stores.
#pragma once

#include "product_schedule.cuh"
#include "product_store.cuh"

namespace sepconv {

template <class Config, class Source>
struct BlockProduct {
  using Shape = ProductShape<Config>;
  using Weights = ProductWeights<Config>;
  using Schedule = ProductSchedule<Config, Source>;
  using Tiling = typename Schedule::Tiling;
  static constexpr int kMaxThreads = Shape::kThreads, kMinBlocks = Config::kMinBlocks;
  static constexpr int kDepth = Config::kDepth;
  static constexpr bool kCopiesInBulk = Config::kBulkSource || Config::kBulkWeights;

  static SEPCONV_DEVICE void run(const Call& call, const Tiling& tiling) {
    const Schedule schedule(call, tiling);
    const int first_channel = schedule.first_channel();
    const Source source(call, tiling.source);
    auto ahead = schedule.start(), at = ahead;
    const bool is_leader = Shape::is_leader();
    if constexpr (kCopiesInBulk) {
      if (is_leader) reset_counters<kDepth + 1>(Shape::kCounters, 1);
    }
    const auto start_copies = [&] {
      if (schedule.has_work(ahead)) {
        if constexpr (kCopiesInBulk) {
          if (is_leader) {
            schedule.start_bulk_source(source, ahead, ahead.counter());
            schedule.start_bulk_weights(ahead);
            arrive(ahead.counter());
          }
        }
        source.start_copy(ahead.tile, ahead.chunk, schedule.stage(ahead));
        if (!Config::kBulkWeights && schedule.has_new_weights(ahead)) {
          Weights::start_copy(call, first_channel, ahead.chunk, schedule.weights(ahead));
        }
        schedule.advance(ahead);
      }
      close_copy_group();
    };
#pragma unroll 1
    for (int i = 0; i < kDepth; ++i) start_copies();
    Weights::stage_biases(call, first_channel);

#pragma unroll 1
    while (schedule.has_work(at)) {
      const auto tile = at.tile;
      WarpProduct<Config> warp;
#pragma unroll 1
      do {
        wait_for_copy_groups<kDepth - 1>();
        if constexpr (kCopiesInBulk) {
          if (is_leader) wait_for_round(at.counter(), at.parity);
        }
        if (!Config::kBulkWeights && schedule.has_new_weights(at)) {
          Weights::prepare(schedule.weights(at));
        }
        __syncthreads();  // this chunk has arrived, and the previous one's buffers are free
        if constexpr (Source::kComputes) {
          source.compute(tile, at.chunk, schedule.stage(at), schedule.inputs(at));
          __syncthreads();  // the inputs are complete, and the stage is free
        }
        if (at.chunk == 0) warp.begin_with_biases();
        warp.add(schedule.inputs(at), source.last_slot(), schedule.weights(at), start_copies);
      } while (schedule.advance(at));
      ProductStore<Config>::run(call, first_channel, warp, source.locator(tile));
    }
  }
};

}  // namespace sepconv
