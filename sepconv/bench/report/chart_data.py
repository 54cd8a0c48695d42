"""What each chart shows. It needs no plotting library, so charts can be checked without one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple
from urllib.parse import quote

from sepconv.bench.environment import digest
from sepconv.bench.floor import CUDA_CORE_RATE, HALF_RATE, TF32_RATE
from sepconv.bench.markdown import one_line
from sepconv.bench.report.figures import Layer, by_kind, grouped, layers_of, variant_speed_ups
from sepconv.bench.report.hardware import HOPPER, architecture_of
from sepconv.bench.results import Results

_LONGEST_LABEL = 36
_HOPPER_ROOFS = {
    "CUDA cores": CUDA_CORE_RATE,
    "TF32 tensor cores": TF32_RATE,
    "16-bit tensor cores": HALF_RATE,
}


@dataclass(frozen=True)
class Chart:
    name: ClassVar[str]
    caption: ClassVar[str]
    gpu: str

    @property
    def digest(self) -> str:
        """The file records it, which ties it to its data whatever version of matplotlib drew it."""
        return digest(self)

    def file_name(self, stem: str) -> str:
        return f"{stem}-{self.name}.svg"

    def markdown(self, stem: str) -> str:
        return f"![{self.caption}]({quote(self.file_name(stem))})"


class Mark(NamedTuple):
    config: str
    speed_up: float
    is_handed_over: bool


@dataclass(frozen=True)
class SpeedUps(Chart):
    name = "speed-up"
    caption = "Speed-up of auto over the peer, by workload"
    groups: list[tuple[str, list[tuple[str, list[Mark]]]]]  # by group and workload


@dataclass(frozen=True)
class Ladder(Chart):
    name = "ladder"
    caption = "Mean speed-up of each variant over the peer"
    kinds: dict[str, dict[str, dict[str, float]]]  # by kind of layer, config and variant


@dataclass(frozen=True)
class Roofline(Chart):
    name = "roofline"
    caption = "Roofline of the forward pass"
    bandwidth: float  # TB/s
    roofs: dict[str, float]  # 10^12 multiply-adds per second
    peer: list[tuple[float, float]]  # multiply-adds per byte, and the rate
    ours: list[tuple[float, float]]
    handed_over: list[tuple[float, float]]


def charts_of(results: Results) -> list[Chart]:
    timed = [it for it in layers_of(results.cells) if it.speed_up]
    known = [it for it in timed if it.work and it.work.multiply_adds and it.work.bytes_moved]
    gpu = _label(results.gpu)
    charts: list[Chart] = [_speed_ups(gpu, timed)] if timed else []
    return charts + ([_roofline(gpu, known, results), _ladder(gpu, known)] if known else [])


def _speed_ups(gpu: str, layers: Sequence[Layer]) -> SpeedUps:
    def mark(layer: Layer) -> Mark:
        return Mark(_label(layer.cell.config), _rounded(layer.speed_up or 0), layer.is_handed_over)

    def workloads(group: Sequence[Layer]) -> list[tuple[str, list[Mark]]]:
        by_name = grouped(group, lambda it: it.cell.name)
        return [(_label(name), list(map(mark, configs))) for name, configs in by_name.items()]

    groups = grouped(layers, lambda it: it.cell.group)
    return SpeedUps(gpu, [(_label(name), workloads(group)) for name, group in groups.items()])


def _ladder(gpu: str, layers: Sequence[Layer]) -> Ladder:
    def rungs(chosen: Sequence[Layer]) -> dict[str, float]:
        return {name: _rounded(value) for name, value in variant_speed_ups(chosen).items()}

    kinds = {
        _label(kind): {
            config: rungs(chosen)
            for config, chosen in grouped(of_kind, lambda it: _label(it.cell.config)).items()
        }
        for kind, of_kind in by_kind(layers).items()
    }
    return Ladder(gpu, kinds)


def _roofline(gpu: str, layers: Sequence[Layer], results: Results) -> Roofline:
    def point(layer: Layer, us: float | None) -> tuple[float, float]:
        assert layer.work and us
        operations = layer.work.multiply_adds
        return _rounded(operations / layer.work.bytes_moved), _rounded(operations / us / 1e6)

    roofs = _HOPPER_ROOFS if architecture_of(results) == HOPPER else {}
    return Roofline(
        gpu,
        _rounded(max(results.runs[it.cell.run].bandwidth for it in layers) / 1e12),
        {name: rate / 1e12 for name, rate in roofs.items()},
        [point(it, it.cell.peer_us) for it in layers],
        [point(it, it.cell.auto.us) for it in layers if not it.is_handed_over],
        [point(it, it.cell.auto.us) for it in layers if it.is_handed_over],
    )


def _rounded(value: float) -> float:
    """The last digits of a mean differ between platforms, and must not reach the digest."""
    return float(f"{value:.3g}")


def _label(text: str) -> str:
    """A long name loses its middle, since a model's layers differ only at the end."""
    text, half = one_line(text), _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[: half - 1]}\u2026{text[-half:]}"
