"""The layers we measure: KernelBench's problems 82 to 87, and layers of public models."""

import csv
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor

from sepconv.describe import describe
from sepconv.problem import Operator, Problem
from sepconv.request import Operands, Options
from sepconv.verify.cases import Case

SEED = 0  # of the random data of every measurement


class WorkloadError(ValueError):
    """The workloads that were asked for cannot be made."""


class Config(NamedTuple):
    dtype: torch.dtype
    layout: torch.memory_format


CONFIGS = {
    f"{type_name}/{layout_name}": Config(getattr(torch, type_name), layout)
    for type_name in ("float32", "bfloat16", "float16")
    for layout_name, layout in (("nchw", torch.contiguous_format), ("nhwc", torch.channels_last))
}


@dataclass(frozen=True)
class Workload:
    group: str
    name: str
    case: Case

    def operands(self, config: str, device: torch.device | str) -> Operands:
        """Signed random data, with weights scaled to keep each stage's output near one."""
        dtype, layout = CONFIGS[config]

        def draw(name: str, shape: tuple[int, ...]) -> Tensor:
            memory_format = layout if len(shape) == 4 else torch.contiguous_format
            # Some models feed channels-last tensors to a layer whatever their own layout.
            if name in self.case.placements and self.case.placements[name].channels_last:
                memory_format = torch.channels_last
            tensor = torch.empty(shape, dtype=dtype, device=device, memory_format=memory_format)
            return tensor.normal_(std=math.prod(shape[1:]) ** -0.5 if "weight" in name else 1)

        return Operands(**{name: draw(name, shape) for name, shape in self.case.shapes().items()})

    def problem(self, config: str, tf32: bool = True) -> Problem:
        return describe(self.operands(config, "meta"), self.case.options, tf32)

    def check(self) -> None:
        """Refuses a layer that PyTorch would refuse."""
        try:
            # A filter that is too large would give the residual a negative size first.
            replace(self, case=replace(self.case, extras=frozenset())).problem("float32/nchw")
        except RuntimeError as error:
            raise WorkloadError(str(error)) from error

    def stages(self) -> tuple["Workload", ...]:
        """A separable layer as two; any other has none."""
        case = self.case
        if case.operator != "separable":
            return ()
        batch, channels, height, width = self.problem("float32/nchw").intermediate.shape
        first = replace(case, operator="depthwise")
        second = replace(
            case,
            operator="pointwise",
            input_shape=(batch, channels, height, width),
            filter_size=(1, 1),
            multiplier=1,
            options=Options(pointwise_activation=case.options.pointwise_activation),
        )
        return tuple(
            Workload(self.group, f"{self.name}.{it.operator}", it) for it in (first, second)
        )

    def with_batch(self, batch: int) -> "Workload":
        return replace(
            self, case=replace(self.case, input_shape=(batch, *self.case.input_shape[1:]))
        )

    def shrunk(self, channels: int, size: int) -> "Workload":
        """The same layer on one image, cut to these channels and, if its filter fits, this size."""
        _, in_channels, height, width = self.case.input_shape
        if depthwise := self.problem("float32/nchw").depthwise:
            size = max(
                size, *(it.span() - sum(it.padding) for it in (depthwise.rows, depthwise.cols))
            )
        case = replace(
            self.case,
            input_shape=(1, min(in_channels, channels), min(height, size), min(width, size)),
            out_channels=min(self.case.out_channels, channels),
        )
        return replace(self, case=case)

    @property
    def layer(self) -> str:
        """Such as '64x96x112x112 3x3 s2 to 24'."""
        case = self.case
        words = [_crossed(case.input_shape), _crossed(case.filter_size)]
        steps = {"s": case.options.stride, "d": case.options.dilation, "m": (case.multiplier,)}
        words += [key + _crossed(dict.fromkeys(it)) for key, it in steps.items() if max(it) > 1]
        if case.operator != "depthwise":
            words.append(f"to {case.out_channels}")
        return " ".join(words)

    @property
    def options(self) -> str:
        """Such as 'padding (1, 1), depthwise_bias, depthwise relu6'."""
        options = self.case.options
        words = [f"padding {options.padding}", *sorted(self.case.extras & {*self.case.shapes()})]
        stages = {
            "depthwise": options.depthwise_activation,
            "pointwise": options.pointwise_activation,
        }
        return ", ".join(words + [f"{stage} {name}" for stage, name in stages.items() if name])

    @property
    def has_steps_to_fuse(self) -> bool:
        """Whether torch.compile has anything to gain over one convolution with its bias."""
        case = self.case
        has_pointwise_bias = "pointwise_bias" in case.shapes()
        return case.operator == "separable" or has_pointwise_bias or any(case.options[3:])


def _crossed(sizes: Iterable[int]) -> str:
    return "x".join(map(str, sizes))


def select_workloads(patterns: Sequence[str]) -> list[Workload]:
    """The workloads whose name or group matches a shell-style pattern."""
    workloads = load_workloads()

    def matches(workload: Workload, pattern: str) -> bool:
        return fnmatch(workload.name, pattern) or fnmatch(workload.group, pattern)

    for pattern in patterns:
        if not any(matches(workload, pattern) for workload in workloads):
            names = dict.fromkeys([it.group for it in workloads] + [it.name for it in workloads])
            raise WorkloadError(f"no workload matches {pattern!r}; choose from {', '.join(names)}")
    return [it for it in workloads if any(matches(it, pattern) for pattern in patterns)]


def load_workloads() -> list[Workload]:
    with Path(__file__).with_name("workloads.csv").open(encoding="utf-8", newline="") as file:
        return [_parse(row) for row in csv.DictReader(file)]


def _parse(row: dict[str, str]) -> Workload:
    def pair(first: str, second: str) -> tuple[int, int]:
        return int(row[first]), int(row[second])

    options = Options(
        pair("stride", "stride"),
        pair("ph", "pw"),
        pair("dilation", "dilation"),
        row["activation" if row["op"] == "depthwise" else "mid_activation"] or None,
        None if row["op"] == "depthwise" else row["activation"] or None,
    )
    case = Case(
        cast(Operator, row["op"]),
        (*pair("n", "c"), *pair("h", "w")),
        pair("kh", "kw"),
        int(row["multiplier"]),
        int(row["out_channels"] or 1),
        options,
        extras=frozenset(["depthwise_bias", "pointwise_bias"] if int(row["bias"]) else []),
    )
    return Workload(row["group"], row["name"], case)
