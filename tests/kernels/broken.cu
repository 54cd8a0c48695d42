// Reverses 64 floats through shared memory, with one deliberate fault chosen by Config::kFault.
#include "call.cuh"

namespace sepconv {

enum Fault {
  kNoFault,
  kReadPastEnd,
  kReadBeforeStart,
  kWritePastEnd,
  kWriteToInput,
  kMisalignedGlobal,
  kMisalignedShared,
  kSharedPastEnd,
  kUnwrittenShared,
  kNoBarrierAfterWrite,
  kNoBarrierAfterRead,
  kWarpBarrierAfterOtherWarpsRead,
  kNoWarpBarrier,
  kReadAfterWarpBarrier,
  kNoCopyWait,
  kCopyWaitAfterBarrier,
  kPendingCopyGroup,
  kNoBulkWait,
  kOpenBulkRound,
  kWrongBulkBytes,
  kMisalignedBulkTarget,
  kMisalignedBulkCorner,
  kMisalignedGroupRows,
  kDivergentBarrier,
  kPartialWarp,
  kSkippedOutput,
  kSharedOutput,
  kRegisterOverrun,
  kDivisionByZero,
};

template <class Config>
struct Broken {
  struct Tiling {
    TensorMap map;  // its box is the whole input
  };
  static constexpr int kMaxThreads = 64, kMinBlocks = 1;

  static SEPCONV_DEVICE void run(const Call& call, const Tiling& tiling) {
    constexpr Fault kFault = Config::kFault;
    const Global<float> input{call.data.input}, output{call.data.output};
    const Shared<float> copied{0}, stored = copied + 64;
    const int me = threadIdx.x, mirror = 63 - me;
    float values[4] = {};

    if (me < 16) copy_async((copied + 4 * me).address, (input + 4 * me).address);
    if (kFault != kNoCopyWait && kFault != kCopyWaitAfterBarrier) wait_for_copies();
    if (kFault != kDivergentBarrier || me < 32) __syncthreads();
    if (kFault == kCopyWaitAfterBarrier) wait_for_copies();
    if (kFault == kDivergentBarrier) return;

    const float mine = (copied + me).load();
    if (kFault != kUnwrittenShared || me != 5) (stored + me).store(mine);
    if (kFault != kNoBarrierAfterWrite) __syncthreads();
    float result = (stored + mirror).load();
    if (kFault == kWarpBarrierAfterOtherWarpsRead) {
      __syncwarp();
    } else if (kFault != kNoBarrierAfterRead) {
      __syncthreads();
    }
    (stored + me).store(0.0f);

    __syncthreads();
    (stored + (me ^ 1)).load();
    if (kFault != kNoWarpBarrier) __syncwarp();
    if (kFault == kReadAfterWarpBarrier) {  // and the writer is the last to have read
      (stored + (me ^ 1)).load();
      multiply_tiles(Half{}, values, {0, 0}, 0);  // the lanes meet here, but it orders no access
      (stored + me).load();
    }
    (stored + me).store(1.0f);

    copy_async<4>((copied + me).address, (input + me).address);
    close_copy_group();
    if (kFault != kPendingCopyGroup) close_copy_group();
    wait_for_copy_groups<1>();
    (copied + me).load();

    __syncthreads();
    if (me == 0) {
      const int counter = stored.address, target = kFault == kMisalignedBulkTarget ? 16 : 0;
      const int corner[4] = {kFault == kMisalignedBulkCorner};
      reset_counters<1>(counter, 1);
      copy_box_async(counter, target, kFault == kWrongBulkBytes ? 128 : 256, tiling.map, corner);
      if (kFault != kOpenBulkRound) arrive(counter);
      if (kFault != kNoBulkWait) wait_for_round(counter, 0);
    }
    __syncthreads();
    (copied + me).load();

    if (kFault == kReadPastEnd) (input + me + 1).load();
    if (kFault == kReadBeforeStart) (input + (me - 1)).load();
    if (kFault == kWriteToInput) (input + me).store(0.0f);
    if (kFault == kMisalignedGlobal) (input + 2).load<4>(values);
    if (kFault == kMisalignedShared) (copied + 1).load<2>(values);
    if (kFault == kSharedPastEnd) (stored + 64).load();
    if (kFault == kRegisterOverrun) result += values[me];
    if (kFault == kDivisionByZero) result += 1000 / me;
    if (kFault == kPartialWarp && me != 7) {
      u32 words[4];
      load_matrices(words, 0);
    }
    if (kFault == kMisalignedGroupRows) {
      float sums[8] = {};
      multiply_in_group<16>(Half{}, sums, {0, 0, 0, 0}, kSwizzledRowBytes, 0);
    }
    if (kFault == kSkippedOutput && me == 9) return;
    (output + (kFault == kSharedOutput ? me / 2 : me + (kFault == kWritePastEnd))).store(result);
  }
};

}  // namespace sepconv
