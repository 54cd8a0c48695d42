"""DDP and FSDP2 train a converted model, in two processes."""

import pytest


@pytest.mark.slow
def test_ddp_and_fsdp2_under_torchrun(device, torchrun):
    variant = "fused" if device.type == "cuda" else "naive"
    assert (
        torchrun("tests.two_ranks", str(device), SEPCONV_VARIANT=variant).count("passed") == 2 * 3
    )
