"""The figures that the pages and the charts derive from stored layers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import geometric_mean

from sepconv.bench.results import Cell, Measurement, Work
from sepconv.bench.workloads import CONFIGS, Workload, load_workloads
from sepconv.variants import VARIANTS

LEVEL = 0.98  # of the peer's speed; closer than this is within the noise of a run
AUTO_SLACK = 0.10  # `auto` is called behind if it takes this much longer than our best variant
_LARGE_FILTERS = "large"  # the built-in group


@dataclass(frozen=True)
class Layer:
    """A stored cell, with what it takes other cells or its workload to know."""

    cell: Cell
    best_layout_us: float | None  # PyTorch's time in its faster layout, if both were timed
    work: Work | None

    @property
    def speed_up(self) -> float | None:
        return quotient(self.cell.peer_us, self.cell.auto.us)

    @property
    def over_best_layout(self) -> float | None:
        return quotient(self.best_layout_us, self.cell.auto.us)

    @property
    def floor_share(self) -> float | None:
        return quotient(self.cell.floor_us, self.cell.auto.us)

    @property
    def is_handed_over(self) -> bool:
        return "torch" in self.cell.auto.kernels

    @property
    def own_times(self) -> dict[str, float]:
        """Of the forced variants that ran nothing but our kernels."""
        forced = ((name, it) for name, it in self.cell.variants.items() if name != "auto")
        return {name: it.us for name, it in forced if it.us and "torch" not in it.kernels}

    @property
    def auto_lag(self) -> float | None:
        """How much longer `auto` took than our best variant, as a share."""
        slowdown = quotient(self.cell.auto.us, min(self.own_times.values(), default=None))
        return None if slowdown is None else slowdown - 1

    @property
    def kind(self) -> str | None:
        """Layers of one kind have the same variants, and much the same best one."""
        if self.work is None:
            return None
        is_large = self.cell.group == _LARGE_FILTERS and self.work.operator == "depthwise"
        return "large depthwise" if is_large else self.work.operator


def layers_of(cells: Sequence[Cell]) -> list[Layer]:
    """In the order of the configs and the built-in workloads, however the runs came."""
    configs = {name: place for place, name in enumerate(CONFIGS)}
    names = {key: place for place, key in enumerate(_built_in())}

    def place(cell: Cell) -> tuple[int, int, str]:
        built_in = names.get((cell.group, cell.name), len(names))
        return configs.get(cell.config, len(configs)), built_in, cell.group

    def in_any_layout(cell: Cell) -> tuple[str, ...]:
        return cell.group, cell.name, cell.config.partition("/")[0]

    layouts = grouped((it for it in cells if it.peer_us), in_any_layout)

    def best_layout_us(cell: Cell) -> float | None:
        alike = layouts.get(in_any_layout(cell), [])
        times = [it.peer_us or 0 for it in alike if it.has_layer_of(cell)]
        return min(times) if len(times) > 1 else None

    return [Layer(it, best_layout_us(it), _work(it)) for it in sorted(cells, key=place)]


def variant_speed_ups(layers: Sequence[Layer]) -> dict[str, float]:
    """The mean for `auto` and each variant that ran on every one of the layers, so all compare."""
    timed = [it for it in layers if it.speed_up]
    means = {
        name: mean(quotient(it.cell.peer_us, it.own_times[name]) for it in timed)
        for name in VARIANTS
        if all(name in it.own_times for it in timed)
    }
    means["auto"] = mean(it.speed_up for it in timed)
    return {name: value for name, value in means.items() if value}


def best_variant(layers: Sequence[Layer]) -> str | None:
    means = variant_speed_ups(layers)
    return max((name for name in means if name != "auto"), key=means.__getitem__, default=None)


def over_best_layout(layers: Sequence[Layer]) -> float | None:
    """The mean, if all are known: one of fewer layers would not compare with its neighbours."""
    values = [it.over_best_layout for it in layers]
    return mean(values) if all(values) else None


def mean_floor_share(layers: Sequence[Layer]) -> float | None:
    """Tensor cores can beat a depthwise floor, which must not make up for other layers."""
    return mean(min(it.floor_share, 1) for it in layers if it.floor_share)


def by_kind(layers: Sequence[Layer]) -> dict[str, list[Layer]]:
    return {kind: some for kind, some in grouped(layers, lambda it: it.kind).items() if kind}


def others_in(variant: str, measurement: Measurement) -> list[str]:
    """The other variants, or "torch", that ran a stage of a forced variant's call."""
    owners = (kernel.partition("_")[0] for kernel in measurement.kernels)
    return [owner for owner in dict.fromkeys(owners) if owner != variant]


def quotient(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None


def mean(values: Iterable[float | None]) -> float | None:
    """The geometric mean of those that are known."""
    known = [value for value in values if value]
    return geometric_mean(known) if known else None


def grouped[Item, Label](
    items: Iterable[Item], label: Callable[[Item], Label]
) -> dict[Label, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[label(item)].append(item)
    return dict(groups)


def _work(cell: Cell) -> Work | None:
    """Results that do not record it can still be told by their built-in workload."""
    return cell.work or _built_in_work(*cell.key, cell.layer)


@cache
def _built_in_work(group: str, name: str, config: str, layer: str) -> Work | None:
    workload = _built_in().get((group, name))
    if workload is None or workload.layer != layer or config not in CONFIGS:
        return None
    return Work.of(workload.problem(config))


@cache
def _built_in() -> dict[tuple[str, str], Workload]:
    return {(it.group, it.name): it for it in load_workloads()}
