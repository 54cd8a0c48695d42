// The sizes of a block's pointwise product, and where its operands lie in shared memory.
// sepconv/tiling/products/block.py mirrors them.
//
// Operands are counted in 32-bit words, of one channel or two. Four warps make a group, which owns
// 64 x kWarpTiles pixels by kGroupChannels output channels. A pixel's place in the tile is its
// slot.
#pragma once

#include "epilogue.cuh"

namespace sepconv {

template <class Config>
struct ProductShape {
  using Value = typename Config::Value;
  static constexpr int kSize = sizeof(Value), kWordBytes = 4, kWordChannels = kWordBytes / kSize;

  static constexpr int kTilePixels = 16, kStepWords = 8, kGroupWarps = 4;
  static constexpr int kWarpPixels = Config::kWarpTiles * kTilePixels;
  static constexpr int kPixelWarps = Config::kPixelGroups * kGroupWarps;
  static constexpr int kPixelThreads = kPixelWarps * kWarpSize;
  static constexpr int kThreads = kPixelThreads * Config::kChannelGroups;
  static constexpr int kPixels = kPixelWarps * kWarpPixels;
  static constexpr int kChannels = Config::kChannelGroups * Config::kGroupChannels;

  // Further groups may do the copying. Otherwise the threads that multiply do.
  static constexpr bool kIsRelay = Config::kCopyGroups > 0;
  static constexpr int kGroupThreads = kGroupWarps * kWarpSize;
  static constexpr int kCopyThreads =  // at work on one chunk
      kIsRelay ? Config::kCopyGroups / Config::kCopyTurns * kGroupThreads : kThreads;

  // Barrier 0 is the block's own, and each group has one from kGroupBarriers on.
  static constexpr int kBiasBarrier = 1, kCopyBarrier = 2, kGroupBarriers = 3;

  // A chunk is the part of the sum that is staged at a time.
  static constexpr int kChunkBytes = Config::kChunkWords * kWordBytes;
  static constexpr int kChunkChannels = Config::kChunkWords * kWordChannels;
  static constexpr int kSteps = Config::kChunkWords / kStepWords;
  static_assert(kSteps * kStepWords == Config::kChunkWords && kChunkBytes <= kSwizzledRowBytes);

  // A chunk's inputs lie as [slot][channel], or as [channel][slot] if they are planar. The pitch
  // keeps reads of fragments free of bank conflicts, as does the swizzle of a bulk copy.
  static constexpr int kInputPitch = Config::kPlanarInputs ? (kPixels + 8) * kSize
                                     : Config::kBulkInputs ? kSwizzledRowBytes
                                                           : kChunkBytes + kVectorBytes;

  // Shared memory: counters, biases, outputs on their way, weights, then the source's buffers
  static constexpr int kCounters = 0, kCounterBytes = 8, kMostCounters = 16;
  static constexpr int kBiases = kMostCounters * kCounterBytes;
  static constexpr int kOutputs = kBiases + kChannels * sizeof(float);
  static constexpr int kSwizzlePeriod = 8 * kSwizzledRowBytes;
  static constexpr int kWeights =
      ceil_div(kOutputs + Config::kOutputBytes, kSwizzlePeriod) * kSwizzlePeriod;
  static constexpr int kWeightBytes = kChannels * kSwizzledRowBytes;

  // A thread's columns of the product come in pairs. The weights' rows are shuffled so that these
  // make runs of neighbouring channels, which NHWC can store as vectors.
  static constexpr int kRun = Config::kChannelsLast ? larger(Config::kStoreVector, 2) : 2;
  static_assert(Config::kGroupChannels % larger(4 * kRun, 16) == 0);

  // Within a group: first comes the first pair of every run, then the second, and so on.
  static __device__ constexpr int column_of(u32 channel) {
    return channel % kRun / 2 * (2 * Config::kGroupChannels / kRun) + channel / kRun * 2 +
           channel % 2;
  }

  static SEPCONV_DEVICE u32 thread() { return threadIdx.x % kThreads; }
  static SEPCONV_DEVICE u32 copy_thread() { return threadIdx.x % kCopyThreads; }
  static SEPCONV_DEVICE u32 lane() { return threadIdx.x % kWarpSize; }
  static SEPCONV_DEVICE u32 channel_group() { return thread() / kPixelThreads; }
  static SEPCONV_DEVICE int warp_slot() { return thread() / kWarpSize % kPixelWarps * kWarpPixels; }

  // The leader starts the bulk copies. It is in the last warp, the likeliest to have no patch.
  static SEPCONV_DEVICE bool is_leader() { return copy_thread() == kCopyThreads - kWarpSize; }
};

// Where a slot's output goes, if it has one
struct Pixel {
  Position at;
  bool is_output;
};

}  // namespace sepconv
