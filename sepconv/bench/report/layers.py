"""The report's tables of layers, for the forward pass and for the training step."""

from collections.abc import Sequence
from operator import itemgetter

from sepconv.bench.markdown import MISSING, bold, duration, inert, percent, ratio, table
from sepconv.bench.report.figures import (
    AUTO_SLACK,
    LEVEL,
    Layer,
    best_variant,
    by_kind,
    grouped,
    mean,
    mean_floor_share,
    others_in,
    over_best_layout,
    variant_speed_ups,
)
from sepconv.bench.report.runs import run_of
from sepconv.bench.results import Cell, Measurement, Results
from sepconv.variants import VARIANTS

_PEERS = {"eager": "Eager", "compile": "Compiled"}

SUMMARY_KEY = (
    "`auto`'s speed-up over the peer, then over PyTorch's best layout, then its share of the "
    "floor, of which no layer counts for more than 100%. All are geometric means, with the number "
    "of workloads in brackets. Calls that `auto` hands to PyTorch are included."
)


def summary(layers: Sequence[Layer]) -> str:
    configs = list(grouped(layers, lambda it: it.cell.config))

    def means(group: Sequence[Layer], config: str) -> str:
        timed = [it for it in group if it.cell.config == config and it.speed_up]
        if not timed:
            return MISSING
        return (
            f"**{ratio(mean(it.speed_up for it in timed))}**, "
            f"{ratio(over_best_layout(timed))}, "
            f"{percent(mean_floor_share(timed))} ({len(timed)})"
        )

    rows = (
        [inert(name), *(means(group, config) for config in configs)]
        for name, group in grouped(layers, lambda it: it.cell.group).items()
    )
    return table(["Group", *map(inert, configs)], rows)


def variant_summary(layers: Sequence[Layer]) -> list[str]:
    names = [*VARIANTS, "auto"]
    rows = []
    for kind, of_kind in by_kind(layers).items():
        for config, chosen in grouped(of_kind, lambda it: it.cell.config).items():
            means = variant_speed_ups(chosen)
            best = best_variant(chosen)
            times = (bold(ratio(means[it])) if it == best else ratio(means.get(it)) for it in names)
            rows.append([inert(kind), inert(config), *times])
    if not rows:
        return []
    return [
        "Each variant's mean speed-up over the peer, with the best in bold. A dash marks one "
        "that has no kernel of its own for these layers, or did not run on all of them.",
        table(["Layers", "Config", *names], rows),
    ]


def losses(layers: Sequence[Layer], heading: str) -> list[str]:
    def behind(speed_ups: Sequence[float | None]) -> str:
        pairs = zip(speed_ups, layers, strict=True)
        slower = [(value, it.cell) for value, it in pairs if value and value < LEVEL]
        rows = [
            [*_subject(cell), ratio(value), _kernels(cell.auto)]
            for value, cell in sorted(slower, key=itemgetter(0))
        ]
        if not any(speed_ups):
            return "Not measured."
        return table(["Workload", "Config", "Speed-up", "Ran"], rows) if rows else "Nowhere."

    start = f"{heading} Where `auto` is more than {1 - LEVEL:.0%} behind"
    return [
        f"{start} the peer",
        behind([it.speed_up for it in layers]),
        f"{start} PyTorch's best layout",
        behind([it.over_best_layout for it in layers]),
        *_missed_variants(layers, heading),
        *_failures(layers, heading),
    ]


def _missed_variants(layers: Sequence[Layer], heading: str) -> list[str]:
    lags = [(lag, it) for it in layers if (lag := it.auto_lag) is not None]
    if not lags:
        return []
    rows = [
        [
            *_subject(it.cell),
            percent(lag),
            inert(min(it.own_times, key=it.own_times.__getitem__)),
            _kernels(it.cell.auto),
        ]
        for lag, it in sorted(lags, key=itemgetter(0), reverse=True)
        if lag > AUTO_SLACK
    ]
    return [
        f"{heading} Where `auto` is more than {AUTO_SLACK:.0%} behind our best variant",
        table(["Workload", "Config", "Behind by", "Best", "Ran"], rows) if rows else "Nowhere.",
    ]


def _failures(layers: Sequence[Layer], heading: str) -> list[str]:
    rows = [
        [*_subject(layer.cell), inert(name), inert(it.failure)]
        for layer in layers
        for name, it in layer.cell.measurements.items()
        if it.failure
    ]
    header = ["Workload", "Config", "Variant", "Why"]
    return [f"{heading} Not timed", table(header, rows)] if rows else []


def details(layers: Sequence[Layer], results: Results, heading: str) -> list[str]:
    blocks = []
    for config, of_config in grouped(layers, lambda it: it.cell.config).items():
        blocks.append(f"{heading} {inert(config)}")
        for name, group in grouped(of_config, lambda it: it.cell.group).items():
            blocks += [f"{heading}# {inert(name)}", _outcomes(group, results), _evidence(group)]
    return blocks


def _outcomes(layers: Sequence[Layer], results: Results) -> str:
    header = ["Workload", "Layer", "Floor", "Peer", "auto", "Speed-up", "Over best layout"]
    rows = (
        [
            *map(inert, (it.cell.name, it.cell.layer)),
            *map(duration, (it.cell.floor_us, it.cell.peer_us, it.cell.auto.us)),
            bold(ratio(it.speed_up)),
            ratio(it.over_best_layout),
            percent(it.floor_share),
            _kernels(it.cell.auto),
            run_of(it.cell, results),
        ]
        for it in layers
    )
    return table([*header, "Of floor", "`auto` ran", "Run"], rows)


def _evidence(layers: Sequence[Layer]) -> str:
    cells = [it.cell for it in layers]
    names = [it for it in (*_PEERS, *VARIANTS) if any(it in cell.measurements for cell in cells)]

    def time(name: str, measurement: Measurement) -> str:
        others = "".join(f" (with {_kernel(it)})" for it in others_in(name, measurement))
        return duration(measurement.us) + others

    def row(cell: Cell) -> list[str]:
        auto, eager = cell.auto, cell.peers.get("eager", Measurement())
        return [
            inert(cell.name),
            *(time(name, cell.measurements.get(name, Measurement())) for name in names),
            f"{percent(auto.spread, 1)} / {percent(eager.spread, 1)}",
            f"{_megabytes(auto)} / {_megabytes(eager)}",
            percent(auto.error),
        ]

    header = ["Workload", *(_PEERS.get(name, name) for name in names)]
    header += ["Spread, `auto` / eager", "Peak MB, `auto` / eager", "`auto`'s error, of its bound"]
    return table(header, map(row, cells))


def _subject(cell: Cell) -> list[str]:
    return [inert(f"{cell.name} ({cell.group})"), inert(cell.config)]


def _kernel(name: str) -> str:
    return "PyTorch" if name == "torch" else inert(name)


def _kernels(measurement: Measurement) -> str:
    return " + ".join(map(_kernel, measurement.kernels)) or MISSING


def _megabytes(measurement: Measurement) -> str:
    peak = measurement.peak_bytes
    return MISSING if peak is None else f"{peak / 1e6:.0f}"
