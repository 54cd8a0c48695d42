// Applies the primitives that only sm_90 has, with one warpgroup.
#include "call.cuh"

namespace sepconv {

constexpr int kGroupThreads = 4 * kWarpSize, kSwizzleBytes = 8 * kSwizzledRowBytes;

// The input is 64 rows of a, then kColumns rows of b. Stores a * transpose(b) + its flat index.
template <class Config>
struct GroupProduct {
  struct Tiling {};
  static constexpr int kMaxThreads = kGroupThreads, kMinBlocks = 1;
  static constexpr int kRows = 64, kColumns = Config::kColumns, kRowWords = 32, kSteps = 4;

  static SEPCONV_DEVICE void run(const Call& call, Tiling) {
    const Global<u32> input{call.data.input};
    const int me = threadIdx.x, row = me / kWarpSize * 16 + me % kWarpSize / 4;
    const auto index_of_sum = [&](int i) {
      return (row + i / 2 % 2 * 8) * kColumns + i / 4 * 8 + me % 4 * 2 + i % 2;
    };

    // b lies two periods in, so that both `rows` and `offset` have one to add.
    for (int i = me; i < kColumns * kRowWords; i += kGroupThreads) {
      Shared<u32>{2 * kSwizzleBytes + swizzled(4 * i)}.store(
          (input + kRows * kRowWords + i).load());
    }
    publish_to_group_products();
    __syncthreads();  // b is stored

    u32 a[kSteps][4];
    float sums[kColumns / 2];
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      a[i / 4][i % 4] = (input + (row + i % 2 * 8) * kRowWords + i / 2 * 4 + me % 4).load();
    }
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) sums[i] = index_of_sum(i);
    const auto hold_registers = [&] {
#pragma unroll
      for (auto& words : a) hold(words);
      hold(sums);
    };

    hold_registers();
    begin_group_products();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      multiply_in_group<kColumns>(typename Config::Operand{}, sums, a[step], kSwizzleBytes,
                                  kSwizzleBytes + step * kSwizzledRowBytes / kSteps);
    }
    close_group_products();
    finish_group_products();
    hold_registers();
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      (Global<float>{call.data.output} + index_of_sum(i)).store(sums[i]);
    }
  }
};

// Copies two boxes a round, all on one counter, and stores them as they lie in shared memory.
template <class Config>
struct BulkCopies {
  static constexpr int kMaxThreads = kGroupThreads, kMinBlocks = 1;
  static constexpr int kRounds = 3;  // the parity comes back to 0
  static constexpr int kCounter = 8, kBoxes = kSwizzleBytes;

  struct Tiling {
    TensorMap map;
    int bytes, corners[kRounds][2][4];
  };

  static SEPCONV_DEVICE void run(const Call& call, const Tiling& tiling) {
    const int me = threadIdx.x, bytes = tiling.bytes;
    if (me == 0) reset_counters<2>(0, 1);
    for (int round = 0; round < kRounds; ++round) {
      if (me == 0) {
        for (int i = 0; i < 2; ++i) {
          copy_box_async(kCounter, kBoxes + i * bytes, bytes, tiling.map, tiling.corners[round][i]);
        }
        arrive(kCounter);
        wait_for_round(kCounter, round % 2);
      }
      __syncthreads();  // the boxes have arrived
      for (int at = me * kVectorBytes; at < 2 * bytes; at += kGroupThreads * kVectorBytes) {
        write_if(true, call.data.output + round * 2 * bytes + at, read<kVectorBytes>(kBoxes + at));
      }
      __syncthreads();  // the next round may overwrite them
    }
  }
};

}  // namespace sepconv
