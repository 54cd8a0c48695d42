"""The report's sections on the host's time."""

from sepconv.bench.markdown import duration, inert, ratio, table
from sepconv.bench.report.figures import quotient
from sepconv.bench.report.runs import run_of
from sepconv.bench.results import Results


def host_sections(results: Results) -> list[str]:
    return _eager_calls(results) + _first_calls(results)


def _eager_calls(results: Results) -> list[str]:
    rows = [
        [
            *map(inert, (it.layer, it.interface)),
            *map(duration, (it.sepconv_us, it.torch_us)),
            ratio(quotient(it.torch_us, it.sepconv_us)),
            run_of(it, results),
        ]
        for it in results.eager_calls
    ]
    if not rows:
        return []
    return [
        "## Calls from Python",
        "Wall-clock microseconds per call in a loop, by pytest-benchmark: float32 NCHW, 3x3, "
        "`auto`. On the small input this is the host's time.",
        table(["Layer", "Interface", "sepconv", "PyTorch", "Speed-up", "Run"], rows),
    ]


def _first_calls(results: Results) -> list[str]:
    rows = [
        [inert(it.name), *map(duration, (it.cold_ms, it.cached_ms)), run_of(it, results)]
        for it in results.first_calls
    ]
    if not rows:
        return []
    return [
        "## The first call in a process",
        "Wall-clock milliseconds, at batch 1.",
        table(["Workload", "Empty cache", "From the disk cache", "Run"], rows),
    ]
