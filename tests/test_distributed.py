"""DDP and FSDP2 train a converted model, in two processes."""

import os
import subprocess
import sys
from pathlib import Path


def test_ddp_and_fsdp2_under_torchrun(device):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    variant = "fused" if device.type == "cuda" else "naive"
    result = subprocess.run(
        [*torchrun, *loopback, "-m", "tests.two_ranks", str(device)],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"SEPCONV_VARIANT": variant, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("passed") == 2 * 3
