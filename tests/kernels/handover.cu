// One warp passes rounds of 64 floats through one buffer to a team of two warps, which reverses
// them. Config::kFault leaves out one step of the hand-over.
#include "call.cuh"

namespace sepconv {

enum Fault {
  kNoFault,
  kNoWait,
  kEarlyArrival,
  kNoWaitForRelease,
  kEarlyRelease,
  kNoTeamBarrier,
  kNoReset
};

template <class Config>
struct Handover {
  struct Tiling {};
  static constexpr Fault kFault = Config::kFault;
  static constexpr int kTeam = 2 * kWarpSize, kMaxThreads = kTeam + kWarpSize, kMinBlocks = 1;
  static constexpr int kRounds = 3, kFilled = 0, kReleased = 8, kTeamBarrier = 1;
  static constexpr int kBuffer = 16, kReversed = kBuffer + 4 * kTeam;

  static SEPCONV_DEVICE void run(const Call& call, Tiling) {
    if (threadIdx.x == 0) {
      reset_counters<1>(kFilled, kWarpSize);
      if (kFault != kNoReset) reset_counters<1>(kReleased, kTeam);
    }
    __syncthreads();  // the counters are ready
    for (int round = 0; round < kRounds; ++round) {
      threadIdx.x < kTeam ? reverse(call, round) : supply(call, round);
    }
    wait_for_copies();
  }

  static SEPCONV_DEVICE void supply(const Call& call, int round) {
    const int first = threadIdx.x % kWarpSize * 2;
    if (kFault != kNoWaitForRelease) wait_for_round(kReleased, (round + 1) % 2);
    copy_async<8>(kBuffer + 4 * first, call.data.input + 4 * (round * kTeam + first));
    kFault == kEarlyArrival ? arrive(kFilled) : arrive_after_copies(kFilled);
  }

  static SEPCONV_DEVICE void reverse(const Call& call, int round) {
    const int me = threadIdx.x;
    const Shared<float> buffer{kBuffer}, reversed{kReversed};
    if (kFault != kNoWait) wait_for_round(kFilled, round % 2);
    if (kFault == kEarlyRelease) arrive(kReleased);
    (reversed + (kTeam - 1 - me)).store((buffer + me).load());
    if (kFault != kNoTeamBarrier) sync_threads<kTeam>(kTeamBarrier);
    (Global<float>{call.data.output} + (round * kTeam + me)).store((reversed + me).load());
    if (kFault != kEarlyRelease) arrive(kReleased);
  }
};

}  // namespace sepconv
