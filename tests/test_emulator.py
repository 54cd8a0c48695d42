"""Each check of the emulator, proved with a deliberately broken kernel."""

import pytest
import torch
from hypothesis import find
from hypothesis import strategies as st

import sepconv
from sepconv import BuildError, EmulatorFault
from sepconv.plan import DeviceLimits
from sepconv.tensor_map import MAP_BYTES, TensorMap
from sepconv.verify.check import planning_for

WHOLE_INPUT = TensorMap(0, 256, (64, 1, 1, 1), (4, 16, 16, 16), (64, 1, 1, 1), False, False)


@pytest.fixture
def reverse(run_test_kernel):
    def run(fault, input=None, **launch):
        input = torch.arange(64.0) if input is None else input
        launch = {"shared_bytes": 512, "tiling": bytes(MAP_BYTES), "maps": (WHOLE_INPUT,), **launch}
        return run_test_kernel("broken", {"kFault": fault}, input, torch.empty(64), **launch)

    return run


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("kReadPastEnd", "thread 63: out-of-bounds global read"),
        ("kReadBeforeStart", "thread 0: out-of-bounds global read"),
        ("kWritePastEnd", "thread 63: out-of-bounds global write"),
        ("kWriteToInput", "out-of-bounds global write"),
        ("kMisalignedGlobal", "misaligned global read of 16 bytes"),
        ("kMisalignedShared", "misaligned shared read of 8 bytes"),
        ("kSharedPastEnd", "out-of-bounds shared read"),
        ("kUnwrittenShared", "thread 58: read of unwritten shared memory"),
        ("kNoBarrierAfterWrite", "missing barrier"),
        ("kNoBarrierAfterRead", "missing barrier"),
        ("kWarpBarrierAfterOtherWarpsRead", "missing barrier"),
        ("kNoWarpBarrier", "missing barrier"),
        ("kReadAfterWarpBarrier", "missing barrier"),
        ("kNoCopyWait", "missing copy wait"),
        ("kCopyWaitAfterBarrier", "missing (copy wait|barrier)"),
        ("kPendingCopyGroup", "missing copy wait before the shared read"),
        ("kNoBulkWait", "missing copy wait before the shared read"),
        ("kOpenBulkRound", "deadlock: 63 threads wait at a barrier, .* 1 for a counter"),
        ("kWrongBulkBytes", "size is not that of its box"),
        ("kMisalignedBulkTarget", "misaligned bulk copy"),
        ("kMisalignedBulkCorner", "misaligned bulk copy"),
        ("kMisalignedGroupRows", "rows start within a group of eight"),
        ("kDivergentBarrier", "deadlock: 32 threads wait at a barrier"),
        ("kPartialWarp", "deadlock: .* 31 for their warp"),
        ("kSkippedOutput", "output element 9 was never written"),
        ("kSharedOutput", "written twice"),
        ("kRegisterOverrun", "crashed"),
        ("kDivisionByZero", "crashed"),
    ],
)
def test_fault_is_caught_and_the_emulator_goes_on(reverse, fault, message):
    with pytest.raises(EmulatorFault, match=message):
        reverse(fault)
    assert torch.equal(reverse("kNoFault"), torch.arange(64.0).flip(0))


def test_the_gaps_of_a_view_are_out_of_bounds(reverse):
    with pytest.raises(EmulatorFault, match="out-of-bounds global read"):
        reverse("kNoFault", torch.zeros(8, 16)[:, :12])


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"threads": 1025}, "1025 threads per block"),
        ({"threads": 96}, "launch bound"),
        ({"blocks": 2**31}, "2147483648 blocks"),
        ({"blocks": 0}, "0 blocks"),
        ({"shared_bytes": 228 * 1024}, "bytes of shared memory"),
    ],
)
def test_launch_beyond_the_limits(reverse, launch, message):
    with pytest.raises(EmulatorFault, match=message):
        reverse("kNoFault", **launch)


def test_thread_order_is_not_the_index_order(reverse):
    with pytest.raises(EmulatorFault, match=r"thread [1-9]\d*: out-of-bounds global write"):
        reverse("kWriteToInput")


def test_hypothesis_shrinks_a_fault(reverse):
    def faults(missing):
        try:
            reverse("kNoFault", torch.zeros(100 - missing))
        except EmulatorFault:
            return True
        return False

    assert find(st.integers(0, 90), faults) == 37


def test_build_error_shows_the_compilers_message(reverse):
    with pytest.raises(BuildError, match="kNoSuchFault"):
        reverse("kNoSuchFault")


def test_missing_compiler_is_named(reverse, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BuildError, match=r"no-such-compiler.*install g\+\+"):
        reverse("Fault(0)")


def test_a_device_without_tensor_cores_computes_in_true_float32():
    turing = DeviceLimits(75, 40, 64 * 1024, 64 * 1024)
    input, weight = torch.full((1, 8, 4, 4), 1 + 2.0**-15), torch.ones(4, 8, 1, 1)
    with planning_for(input.device, turing), sepconv.record() as calls:
        output = sepconv.pointwise_conv2d(input, weight, variant="fused")
    assert "cuda_cores" in calls[0].plan.paths
    assert (output == 8 + 2.0**-12).all()
