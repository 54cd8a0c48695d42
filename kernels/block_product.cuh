// The pointwise product of a block: a tile of output channels by a tile of pixels, summed over
// chunks of channels. A Source fills shared memory with each chunk's inputs, by copying them or by
// computing a depthwise stage. A block takes several tiles, and stages weights that fit only once.
//
// A tile of pixels is a run of consecutive patches, which may cross rows and images: small planes
// waste no threads. Its slots are ordered by patch row, then patch, then patch column.
#pragma once

#include "warp_product.cuh"

namespace sepconv {

template <class Config, class Source>
struct BlockProduct {
  using Value = typename Config::Value;
  using Index = typename Config::Index;
  using Warp = WarpProduct<Config>;
  static constexpr int kWarpChannels = Warp::kTiles * Warp::kTileChannels;
  static constexpr int kChannels = Config::kChannelWarps * kWarpChannels;
  static constexpr int kPixels = Config::kPixelWarps * Warp::kPixels;
  static constexpr int kRows = Config::kPatchRows, kCols = Config::kPatchCols;
  static constexpr int kPatches = kPixels / (kRows * kCols);
  static constexpr int kWords = Config::kChunkWords;
  static constexpr int kChunkChannels = kWords * Warp::kWordChannels;
  static constexpr int kWeightPitch = kWords + Warp::kSkew, kInputPitch = kPixels + Warp::kSkew;
  static constexpr int kMaxThreads = Config::kChannelWarps * Config::kPixelWarps * kWarpSize;
  static constexpr int kMinBlocks = Config::kMinBlocks;
  static_assert(kPatches * kRows * kCols == kPixels);
  static_assert(kCols % Config::kStoreVector == 0 && Warp::kRunPixels % Config::kStoreVector == 0);

  struct Tiling {
    Grid patches;
    Divisor channel_tiles;
  };

  static SEPCONV_DEVICE Shared<u32> inputs() { return {0}; }

  static SEPCONV_DEVICE Shared<u32> weights(int chunk) {
    const int buffer = Config::kKeepsWeights ? chunk : 0;
    return inputs() + kWords * kInputPitch + buffer * kChannels * kWeightPitch;
  }

  static SEPCONV_DEVICE Position locate(const Grid& patches, Index patch) {
    Position at;
    at.col = patches.cols.peel(patch) * kCols;
    at.row = patches.rows.peel(patch) * kRows;
    at.image = int(patch);
    return at;
  }

  // Channels past the last are zero in both operands, so that they cannot make a NaN.
  static SEPCONV_DEVICE void stage_weights(const Call& call, int first_out_channel, int chunk) {
    constexpr int kVector = Config::kWeightVector;  // channels in one load
    constexpr int kPieceWords = ceil_div(kVector, Warp::kWordChannels);
    constexpr int kPieceChannels = kPieceWords * Warp::kWordChannels;
    constexpr int kRowPieces = kWords / kPieceWords, kPieces = kChannels * kRowPieces;
    const u32 thread = pinned(threadIdx.x) % kMaxThreads;
#pragma unroll 4
    for (int round = 0; round < ceil_div(kPieces, kMaxThreads); ++round) {
      const u32 piece = round * kMaxThreads + thread;
      const bool is_piece = kPieces % kMaxThreads == 0 || piece < kPieces;
      const int row = piece / kRowPieces, word = piece % kRowPieces * kPieceWords;
      const int out_channel = first_out_channel + row;
      float values[kPieceChannels];
#pragma unroll
      for (int k = 0; k < kPieceChannels; k += kVector) {
        const int channel = chunk * kChunkChannels + word * Warp::kWordChannels + k;
        const bool inside = (out_channel < call.out_channels) & (channel < call.mid_channels);
        call.pointwise_weight<Value>(out_channel, channel)
            .template load_or_zero<kVector>(is_piece & inside, &values[k]);
      }
      u32 words[kPieceWords];
#pragma unroll
      for (int i = 0; i < kPieceWords; ++i) words[i] = Warp::word(&values[i * Warp::kWordChannels]);
      (weights(chunk) + row * kWeightPitch + word).template store<kPieceWords>(words, is_piece);
    }
  }

  // Fills one word of channels for one patch.
  static SEPCONV_DEVICE void stage_patch(const Call& call, Position at, Shared<u32> destination) {
    float values[Warp::kWordChannels][kRows][kCols];
#pragma unroll
    for (int k = 0; k < Warp::kWordChannels; ++k) {
      const int channel = smaller(at.channel + k, call.mid_channels - 1);
      Source::produce(call, {at.image, channel, at.row, at.col}, values[k]);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      u32 words[kCols];
#pragma unroll
      for (int col = 0; col < kCols; ++col) {
        float channels[Warp::kWordChannels];
#pragma unroll
        for (int k = 0; k < Warp::kWordChannels; ++k) {
          channels[k] = at.channel + k < call.mid_channels ? values[k][row][col] : 0.0f;
        }
        words[col] = Warp::word(channels);
      }
      constexpr int kVector = smaller(kCols, 4);
#pragma unroll
      for (int col = 0; col < kCols; col += kVector) {
        (destination + row * kPatches * kCols + col).template store<kVector>(&words[col]);
      }
    }
  }

  // Calls visit(first output, shared-memory destination) for this thread's share of a chunk. Work
  // past the end repeats the last channel or patch, since a branch would serialise the loads.
  template <int kUnrolled, class Visit>
  static SEPCONV_DEVICE void for_each_patch(const Grid& patches, Index first_patch, int chunk,
                                            Visit visit) {
    constexpr int kItems = kWords * kPatches;
    const u32 thread = pinned(threadIdx.x) % kMaxThreads;
#pragma unroll kUnrolled
    for (int round = 0; round < ceil_div(kItems, kMaxThreads); ++round) {
      const u32 item = round * kMaxThreads + thread;
      if (kItems % kMaxThreads != 0 && item >= kItems) continue;
      const int word = Config::kDenseChannels ? item % kWords : item / kPatches;
      const int patch = Config::kDenseChannels ? item / kWords : item % kPatches;
      Position at = locate(patches, smaller(first_patch + patch, Index(patches.count - 1)));
      at.channel = chunk * kChunkChannels + word * Warp::kWordChannels;
      visit(at, inputs() + word * kInputPitch + patch * kCols);
    }
  }

  static SEPCONV_DEVICE void stage_inputs(const Call& call, const Grid& patches, Index first_patch,
                                          int chunk) {
    for_each_patch<Config::kItemsInFlight>(
        patches, first_patch, chunk,
        [&](Position at, Shared<u32> destination) { stage_patch(call, at, destination); });
  }

  // A block loads nothing while it multiplies and stores, so it has the L2 cache fetch ahead.
  static SEPCONV_DEVICE void prefetch_inputs(const Call& call, const Grid& patches,
                                             Index first_patch, int chunk) {
    if (first_patch >= Index(patches.count)) return;
    for_each_patch<1>(patches, first_patch, chunk, [&](Position at, Shared<u32>) {
#pragma unroll
      for (int k = 0; k < Warp::kWordChannels; ++k, ++at.channel) {
        if (at.channel < call.mid_channels) Source::prefetch(call, at);
      }
    });
  }

  static SEPCONV_DEVICE void store(const Call& call, const Grid& patches, Index first_patch,
                                   int first_slot, int first_channel, Warp& warp) {
    constexpr int kVector = Config::kStoreVector;
    constexpr int kPieces = Warp::kRuns * Warp::kRunPixels / kVector;
    Position pixels[kPieces];
    Global<Value> outputs[kPieces];
    bool is_output[kPieces];
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const int run = piece * kVector / Warp::kRunPixels;
      const u32 slot = first_slot + Warp::first_pixel(run) + piece * kVector % Warp::kRunPixels;
      const Index patch = first_patch + slot / kCols % kPatches;
      Position& at = pixels[piece] = locate(patches, patch);
      at.channel = first_channel + Warp::channel(0);
      at.row += slot / (kCols * kPatches);
      at.col += slot % kCols;
      outputs[piece] = call.output<Value>(at);
      is_output[piece] =
          patch < Index(patches.count) && at.row < call.out_height && at.col < call.out_width;
    }

#pragma unroll
    for (int i = 0; i < Warp::kThreadChannels; ++i) {
      const int channel = first_channel + Warp::channel(i);
      const auto finish = pointwise_epilogue<Config>(call, smaller(channel, call.out_channels - 1));
      const i64 offset = (Warp::channel(i) - Warp::channel(0)) *
                         (Config::kChannelsLast ? 1 : call.strides.output.channel);
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const bool wanted = is_output[piece] & (channel < call.out_channels);
        const Position at = pixels[piece];
        float values[kVector];
#pragma unroll
        for (int j = 0; j < kVector; ++j) {
          const int pixel = piece * kVector + j;
          const float sum = warp.sum(i, pixel / Warp::kRunPixels, pixel % Warp::kRunPixels);
          values[j] = finish(
              add_residual<Config>(call, {at.image, channel, at.row, at.col + j}, sum, wanted));
        }
        (outputs[piece] + offset).template store<kVector>(values, wanted);
      }
    }
  }

  static SEPCONV_DEVICE void run(const Call& call, const Tiling& tiling) {
    u32 first_tile = blockIdx.x;
    const int first_channel = tiling.channel_tiles.peel(first_tile) * kChannels;
    const Index start = Index(first_tile) * kPatches;
    const Index step = Index(tiling.channel_tiles.divide(gridDim.x)) * kPatches;
    const int warp_index = threadIdx.x / kWarpSize;
    const int warp_channel = warp_index / Config::kPixelWarps * kWarpChannels;
    const int warp_slot = warp_index % Config::kPixelWarps * Warp::kPixels;
    // With one chunk the sums are not live while inputs are staged, which frees their registers.
    const int chunks = Config::kSingleChunk ? 1 : ceil_div(call.mid_channels, kChunkChannels);

#pragma unroll 1
    for (Index first_patch = start; first_patch < Index(tiling.patches.count);
         first_patch += step) {
      Warp warp;
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; ++chunk) {
        if (!Config::kKeepsWeights || first_patch == start) {
          stage_weights(call, first_channel, chunk);
        }
        stage_inputs(call, tiling.patches, first_patch, chunk);
        if constexpr (Config::kPrefetches) {
          prefetch_inputs(call, tiling.patches, first_patch + step, chunk);
        }
        __syncthreads();  // both operands are complete
        warp.template add<kWords, kWeightPitch, kInputPitch>(
            weights(chunk) + warp_channel * kWeightPitch, inputs() + warp_slot);
        __syncthreads();  // every warp has read them before they are replaced
      }
      store(call, tiling.patches, first_patch, pinned(warp_slot),
            pinned(first_channel + warp_channel), warp);
    }
  }
};

}  // namespace sepconv
