"""Checks the installed variants on this machine, with a few of the property tests' cases."""

import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from typing import Any, get_args
from unittest.mock import patch

import torch

from sepconv.errors import UnsupportedError
from sepconv.plan import DeviceLimits, Plan
from sepconv.problem import Operator
from sepconv.python_file import one_line
from sepconv.request import Options
from sepconv.runtime.source import instantiation
from sepconv.variants import VARIANTS
from sepconv.verify.cases import Case
from sepconv.verify.check import backend_of, check_case, plans_for
from sepconv.verify.document import Code, Heading, Items, Part, Table
from sepconv.verify.sampling import sample
from sepconv.verify.storage import Placement
from sepconv.verify.strategies import cases

CHECKED = (*VARIANTS, "auto")
_TYPES = tuple(dict.fromkeys(it for variant in VARIANTS.values() for it in variant.dtypes))
_LAYOUTS = ("nchw", "nhwc")
_GPU_CASES, _EMULATOR_CASES = 4, 1
_DRAWS_PER_CASE = 6  # spares, for those that are too plain or that a variant refuses


@dataclass
class Cell:
    variant: str
    operator: str
    dtype: str
    layout: str
    passed: int = 0  # on our kernels alone
    handed_over: int = 0  # right, with PyTorch doing all or part of the work
    refused: int = 0
    refusal: str | None = None
    ran: list[str] = field(default_factory=list)  # the variants whose kernels were launched
    failure: str | None = None
    failing_case: str | None = None

    @property
    def status(self) -> str:
        if self.failure:
            return "FAIL"
        if not self.passed:
            return "PyTorch" if self.handed_over else "refused"
        tried = self.passed + self.handed_over
        return f"pass {self.passed}/{tried}" if self.handed_over else "pass"


@dataclass(frozen=True)
class PassTable:
    device: str
    seed: int
    cases: int  # for each cell
    cells: list[Cell]

    @property
    def passed(self) -> bool:
        return not any(cell.failure for cell in self.cells)

    def as_data(self) -> dict[str, Any]:
        cells = [{**asdict(cell), "status": cell.status} for cell in self.cells]
        return {"passed": self.passed, **asdict(self), "cells": cells}

    def as_parts(self) -> Iterator[Part]:
        yield Heading("PASSED" if self.passed else "FAILED", level=1)
        yield Items([f"Device: {self.device}; seed {self.seed}; cases for each cell: {self.cases}"])
        rows: dict[tuple[str, str], list[Cell]] = {}
        for cell in self.cells:
            rows.setdefault((cell.variant, cell.operator), []).append(cell)
        columns = dict.fromkeys(f"{cell.dtype}/{cell.layout}" for cell in self.cells)
        yield Table(
            ["Variant", "Operator", "Kernels of", *columns],
            [[*key, _kernels_of(row), *(it.status for it in row)] for key, row in rows.items()],
        )
        legend = [
            "Kernels of: the variants that ran. Where one has no kernel, a sibling stands in.",
            "PyTorch: every case was handed over. pass 1/2: one of two was, and is not counted.",
        ]
        refusals = (cell.refusal for cell in self.cells if cell.status == "refused")
        yield Items([*legend, *(f"refused: {reason}" for reason in dict.fromkeys(refusals))])
        for cell in self.cells:
            if cell.failure:
                yield Heading(f"Failure: {cell.variant} {cell.operator} {cell.dtype}/{cell.layout}")
                yield Code(f"{cell.failure}\n{cell.failing_case}")


def _kernels_of(row: Sequence[Cell]) -> str:
    return ", ".join(dict.fromkeys(name for cell in row for name in cell.ran)) or "none"


def check_installed(
    device_type: str, variants: Sequence[str] = CHECKED, count: int | None = None, seed: int = 0
) -> PassTable:
    device, on_gpu = torch.device(device_type), device_type == "cuda"
    count = count or (_GPU_CASES if on_gpu else _EMULATOR_CASES)
    limits = backend_of(device).limits
    drawn = {operator: _drawn(operator, count, seed) for operator in get_args(Operator)}
    work, plans = [], []
    for variant, operator, dtype, layout in product(variants, drawn, _TYPES, _LAYOUTS):
        cell = Cell(variant, operator, str(dtype).removeprefix("torch."), layout)
        offered = (_as_config(case, dtype, layout == "nhwc") for case in drawn[operator])
        accepted = _accepted(cell, offered, count, limits)
        work.append((cell, [case for case, _ in accepted]))
        plans += [plan for _, needed in accepted for plan in needed]

    _build(plans, device)
    with patch.dict(os.environ, SEPCONV_EMULATE="1"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using padding='same'")
        for cell, chosen in work:
            _check(cell, chosen, device)
    name = limits.name if on_gpu else "the CPU emulator"
    return PassTable(name, seed, count, [cell for cell, _ in work])


def _drawn(operator: Operator, count: int, seed: int) -> list[Case]:
    """A usual layer first. The rest have enough channels and pixels for a layout to matter."""
    options = Options(padding=(1, 1), depthwise_activation="relu6", pointwise_activation="relu")
    biases = frozenset({"depthwise_bias", "pointwise_bias"})
    usual = Case(
        operator, (2, 24, 19, 28), out_channels=40, options=options, extras=biases, seed=seed
    )
    others = sample(cases(operator), _DRAWS_PER_CASE * count, seed)
    return [usual, *(case for case in others if min(case.input_shape[1:]) > 1)]


def _as_config(case: Case, dtype: torch.dtype, channels_last: bool) -> Case:
    placements = {
        name: replace(case.placements.get(name, Placement()), channels_last=channels_last)
        for name in case.shapes()
    }
    return replace(
        case, dtype=dtype, placements=placements, small_device=False, plain_instructions=False
    )


def _accepted(
    cell: Cell, offered: Iterator[Case], count: int, limits: DeviceLimits
) -> list[tuple[Case, list[Plan]]]:
    accepted: list[tuple[Case, list[Plan]]] = []
    for case in offered:
        try:
            accepted.append((case, plans_for(case, cell.variant, limits)))
        except UnsupportedError as refusal:
            cell.refused += 1
            cell.refusal = cell.refusal or str(refusal).removesuffix("; use auto or torch")
        if len(accepted) == count:
            break
    return accepted


def _build(plans: Sequence[Plan], device: torch.device) -> None:
    """Side by side. A build that fails here fails again in its cell."""
    backend, distinct = backend_of(device), [*{instantiation(it): it for it in plans}.values()]
    if device.type == "cpu" and distinct:
        backend.load(distinct[0])  # it builds the emulator itself, or says that it cannot
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        wait([pool.submit(backend.load, plan) for plan in distinct])
    finally:
        pool.shutdown(cancel_futures=True)


def _check(cell: Cell, chosen: Sequence[Case], device: torch.device) -> None:
    for case in chosen:
        try:
            calls = check_case(case, cell.variant, device)
        except (AssertionError, RuntimeError) as error:
            cell.failure, cell.failing_case = one_line(error), repr(case)
            return
        launched = [call.variant for call in calls if call.kernel]
        cell.ran = list(dict.fromkeys(cell.ran + launched))
        if len(launched) == len(calls):
            cell.passed += 1
        else:
            cell.handed_over += 1
