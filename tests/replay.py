"""Stand-ins for measurements: made-up rows, and a GPU that replays the committed ones."""

import itertools
from dataclasses import replace
from functools import cache
from pathlib import Path

from sepconv.bench.results import Cell, Measurement, Results, Run, load_results

REPORTS = Path(__file__).parents[1] / "reports"
# Samples of what each release stored. They are never edited.
RELEASES = sorted((Path(__file__).parent / "released").iterdir())
H100 = REPORTS / "nvidia-h100-80gb-hbm3.json"

_ticks = itertools.count()


def cell(name, auto_us, **changes):
    peers = {"eager": Measurement(400.0), "compile": Measurement(200.0)}
    variants = {"auto": Measurement(auto_us, kernels=["register_depthwise_flat", "torch"])}
    return replace(
        Cell("then", "group", name, "float32/nchw", "1x1", 10, peers, variants), **changes
    )


def results(*cells, gpu="Some GPU", **of_runs):
    runs = {it.run: Run(it.run, {}, 3e12, **of_runs) for it in cells}
    return Results(gpu, runs, list(cells))


@cache
def _committed():
    return load_results(H100)


class ReplayedGpu:
    """`change` may alter or interrupt each row on its way."""

    def __init__(self, name="Some GPU", uuid="GPU-0", change=lambda row: row, **of_run):
        self.name, self.uuid, self.change, self.of_run = name, uuid, change, of_run
        self.built, self.measured = [], []

    def start_run(self):
        return replace(Run(f"tick {next(_ticks):04}", {}, 3e12), **self.of_run)

    def build(self, tasks, deadline):
        self.built += [task.title for task in tasks]

    def measure(self, task, run):
        rows = [self.change(replace(row, run=run.key)) for row in task.rows_in(_committed())]
        assert rows, f"the committed results lack {task.title}"
        self.measured.append(task.title)
        return rows

    def measure_models(self, tasks, run, workers, deadline):
        return ((task, self.measure(task, run)) for task in tasks)
