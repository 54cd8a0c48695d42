// One thread of each of two warps reads a value, after the rest have reached a team's barrier. Past
// the barrier, one of the two overwrites it. That is no race, unless the barrier is left out.
#include "call.cuh"

namespace sepconv {

template <class Config>
struct Stragglers {
  struct Tiling {};
  static constexpr int kMaxThreads = 2 * kWarpSize, kMinBlocks = 1;
  static constexpr int kOthersAreDone = 0, kValue = 8, kTeamBarrier = 1;

  static SEPCONV_DEVICE void run(const Call& call, Tiling) {
    const Shared<float> value{kValue};
    const int me = threadIdx.x;
    if (me == 0) {
      reset_counters<1>(kOthersAreDone, kMaxThreads - 2);
      value.store(Global<float>{call.data.input}.load());
    }
    __syncthreads();  // the counter and the value are ready
    if (me == 0 || me == kMaxThreads - 1) {
      wait_for_round(kOthersAreDone, 0);
      (Global<float>{call.data.output} + me / kWarpSize).store(value.load());
    } else {
      arrive(kOthersAreDone);
    }
    if (Config::kHasBarrier) sync_threads<kMaxThreads>(kTeamBarrier);
    if (me == 0) value.store(0.0f);
  }
};

}  // namespace sepconv
