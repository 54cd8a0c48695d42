"""Hand-overs between warps through counters: on the hardware, and the emulator's checks of them."""

import pytest
import torch

from sepconv import EmulatorFault
from sepconv.verify.check import backend_of

ROUNDS = torch.arange(192.0).view(3, 64)


@pytest.fixture
def reverse(run_test_kernel):
    def run(fault, input=ROUNDS):
        return run_test_kernel(
            "handover", {"kFault": fault}, input, torch.empty_like(input), 1, 96, 528
        )

    return run


def test_a_hand_over_delivers_every_round(reverse, device):
    if not backend_of(device).limits.has_warpgroups:
        pytest.skip("needs a Hopper GPU")
    assert torch.equal(reverse("kNoFault", ROUNDS.to(device)).cpu(), ROUNDS.flip(1))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("kNoWait", "unwritten shared memory|missing copy wait"),
        ("kEarlyArrival", "missing copy wait"),
        ("kNoWaitForRelease", "missing copy wait before the shared write"),
        ("kEarlyRelease", "missing (barrier|copy wait)"),
        ("kNoTeamBarrier", "missing barrier"),
        ("kNoReset", "unwritten shared memory|never reset"),
    ],
)
def test_a_missing_step_is_caught(reverse, fault, message):
    with pytest.raises(EmulatorFault, match=message):
        reverse(fault)


def test_a_team_barrier_orders_the_reads_of_its_last_arrivals(run_test_kernel):
    def run(has_barrier):
        constants = {"kHasBarrier": has_barrier}
        return run_test_kernel("stragglers", constants, torch.ones(1), torch.empty(2), 1, 64, 16)

    assert run(has_barrier=True).tolist() == [1, 1]
    with pytest.raises(EmulatorFault, match="missing barrier"):
        run(has_barrier=False)
