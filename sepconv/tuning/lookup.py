"""From a problem to its entry in the tuning table, and from an entry to a plan.

An entry only names one of the plans that a variant offers for the problem at hand, so no table can
make a result wrong.
"""

import math
import warnings
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from sepconv.plan import DeviceLimits, Plan
from sepconv.problem import Problem
from sepconv.tuning.table import Entry, TableError, read_table, table_path
from sepconv.variants.variant import Variant


def layer_key(problem: Problem) -> str:
    """A problem without its batch and its views. Tables store this text, so it must not change."""
    words = [str(problem.dtype).removeprefix("torch.")]
    words.append("nhwc" if problem.channels_last else "nchw")
    if (problem.input.strides[1] == 1) != (problem.output.strides[1] == 1):
        words.append("from another layout")
    words.append("x".join(map(str, problem.input.shape[1:])))
    if depthwise := problem.depthwise:
        rows, cols = depthwise.rows, depthwise.cols
        if rows.padded_size == 1:  # a 1-D layer, however its height is described
            rows = replace(rows, stride=1, dilation=1)
        words.append(f"depthwise {rows.taps}x{cols.taps}")
        for name, values, default in (
            ("stride", (rows.stride, cols.stride), 1),
            ("padding", (*rows.padding, *cols.padding), 0),
            ("dilation", (rows.dilation, cols.dilation), 1),
            ("multiplier", (problem.multiplier,), 1),
        ):
            if set(values) != {default}:
                shown = values[:1] if len(set(values)) == 1 else values
                words.append(f"{name} {','.join(map(str, shown))}")
        words += ["bias" if depthwise.bias else "", depthwise.activation or ""]
    if pointwise := problem.pointwise:
        words += [f"pointwise to {problem.output.shape[1]}", "tf32" if pointwise.tf32 else ""]
        words += ["bias" if pointwise.bias else "", "residual" if pointwise.residual else ""]
        words.append(pointwise.activation or "")
    return " ".join(filter(None, words))


def entry_for(problem: Problem, device: DeviceLimits) -> Entry | None:
    """The layer's entry at the tuned batch size that is nearest by ratio."""
    if not device.name:
        return None
    try:
        path = table_path(device.name)
        status = path.stat()
    except OSError:
        return None
    layers = _layers(path, (status.st_ino, status.st_mtime_ns, status.st_size))
    entries, batch = layers.get(layer_key(problem), []), problem.input.shape[0]
    return min(entries, key=lambda entry: abs(math.log(entry.batch / batch)), default=None)


@lru_cache(maxsize=16)
def _layers(path: Path, revision: tuple[int, ...]) -> dict[str, list[Entry]]:
    """Each revision of a table is read once, and so is complained of once."""
    layers = defaultdict(list)
    try:
        for entry in read_table(path):
            layers[entry.layer].append(entry)
    except TableError as error:
        warnings.warn(
            f"sepconv is using its rules and not the tuning table: {error}; "
            "move it away or delete it",
            stacklevel=2,
        )
    return layers


def offered_plans(
    variant: Variant, problem: Problem, device: DeviceLimits
) -> dict[tuple[str, str], Plan]:
    """The variant's usable plans by kernel and tile. The first is its rule's."""
    if problem.operator not in variant.kernels or variant.refusal(problem, device):
        return {}
    rule = variant.plan(problem, device)
    if rule.exceeded_limit(device):
        return {}
    plans: dict[tuple[str, str], Plan] = {}
    for plan in (rule, *variant.candidates(problem, device)):
        if not plan.exceeded_limit(device):
            plans.setdefault((plan.kernel.name, plan.tile), plan)
    return plans
