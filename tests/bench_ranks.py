"""Run by torchrun for test_bench_team.py. Each scene is `sepconv bench` in a folder of its own."""

import os
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from sepconv.bench.team import joining
from sepconv.cli import main
from tests.replay import ReplayedGpu

OPTIONS = ["--workload", "kernelbench", "--forward", "--host"]


def play(team, root):
    def scene(name, folder, gpu, *options):
        with (
            patch("sepconv.cli.bench.joining", lambda: nullcontext(team)),
            patch("sepconv.cli.bench.open_gpu", lambda: gpu),
            patch("sepconv.bench.report._draw", lambda chart: ""),
        ):
            status = main(["bench", *OPTIONS, *options, "--reports", str(root / folder)])
        print(f"{name}: rank {team.rank} measured {len(gpu.measured)}, status {status}\n", end="")

    uuid = f"GPU-{os.environ['CUDA_VISIBLE_DEVICES']}"
    scene("one host", "one-host", ReplayedGpu(uuid=uuid))
    scene("two models", "two-models", ReplayedGpu(f"Model {team.rank}", uuid))
    scene("one GPU", "one-gpu", ReplayedGpu())
    slow = ReplayedGpu(uuid=uuid)
    with patch("sepconv.bench.run.time") as clock:
        clock.monotonic = lambda: 100 * team.rank * len(slow.measured)
        scene("cut off", f"host-{team.rank}", slow, "--time-limit", "60")
    scene("resumed", f"host-{team.rank}", ReplayedGpu(uuid=uuid))
    if team.leads:
        scene("deserted", "deserted", ReplayedGpu(uuid=uuid))


if __name__ == "__main__":
    with joining() as joined:
        play(joined, Path(sys.argv[1]))
