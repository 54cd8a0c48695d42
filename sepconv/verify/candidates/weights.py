"""Finds which of a candidate's tensors could hold each of the reference's weights.

Names and shapes leave few ways. The checks try each, and accuse a candidate only if all fail.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, islice, product
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sepconv.verify.candidates.trial import Failure

_MAX_MATCHINGS = 48
# The channels may come first or last. A filter's rows and columns may swap only if the shape says
# so: in a square filter, that is a fault.
_ORDERS = ((0, 1, 2, 3), (2, 3, 1, 0))
_COLUMNS_FIRST = ((0, 1, 3, 2), (3, 2, 1, 0))
_HINTS = {"depthwise": ("depth", "dw"), "pointwise": ("point", "pw")}


class Slot(NamedTuple):
    name: str
    order: tuple[int, ...]  # of the reference's axes in it

    def arrange(self, values: Tensor, like: Tensor) -> Tensor:
        return values.permute(self.order).reshape(like.shape)


class TracedSlot(NamedTuple):
    """Some elements of a tensor, in any order. `tracing` finds these."""

    name: str
    positions: Tensor  # flat indices into it
    sources: Tensor  # which of the reference's elements each holds

    def arrange(self, values: Tensor, like: Tensor) -> Tensor:
        """The other elements keep the values of `like`."""
        flat = like.detach().to(values.device, torch.float64, copy=True).flatten()
        flat[self.positions] = values.flatten()[self.sources].double()
        return flat.view(like.shape)


Matching = dict[str, Slot | TracedSlot]  # by operand, such as "depthwise_weight"
Traces = Mapping[str, Sequence[TracedSlot]]  # by operand


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, then buffers, then plain attributes."""
    found: dict[str, Tensor] = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    for prefix, module in model.named_modules():
        plain = {name: it for name, it in vars(module).items() if isinstance(it, Tensor)}
        found.update({f"{prefix}.{name}".lstrip("."): it for name, it in plain.items()})
    return {name: tensor for name, tensor in found.items() if tensor.is_floating_point()}


def matchings(
    model: nn.Module, shapes: Mapping[str, tuple[int, ...]], traces: Traces
) -> list[Matching]:
    """The likeliest first. If there are traces, only those that use one."""
    choices: list[list[Slot | TracedSlot]] = [
        [*traces.get(operand, ()), *slots_for(model, operand, shape)]
        for operand, shape in shapes.items()
    ]
    possible = (it for it in product(*choices) if _is_possible(it, needs_trace=bool(traces)))
    found = [dict(zip(shapes, it, strict=True)) for it in islice(possible, _MAX_MATCHINGS)]
    if not found:
        held = {name: tuple(tensor.shape) for name, tensor in tensors_of(model).items()}
        raise Failure(
            "missing weights",
            f"Model has {_listed(shapes)}, but ModelNew has {_listed(held)}; a padded or packed "
            "weight is found only if it starts with Model's values under the same seed",
        )
    return found


def slots_for(model: nn.Module, operand: str, shape: Sequence[int]) -> list[Slot]:
    """The whole tensors that could hold a weight, the likeliest first."""
    tensors = tensors_of(model)
    # These have PyTorch's layout, even if they are square.
    layers = [it for it in model.modules() if isinstance(it, (nn.Conv2d, nn.Linear))]
    standard = {
        name for name, tensor in tensors.items() if any(tensor is it.weight for it in layers)
    }
    return [
        Slot(name, order)
        for name in sorted(tensors, key=lambda it: _unlikeness(it, tensors[it], operand, shape))
        for order in islice(_orders(shape, tensors[name]), 1 if name in standard else None)
    ]


def _is_possible(slots: Sequence[Slot | TracedSlot], needs_trace: bool) -> bool:
    """Only traced slots can share a tensor."""
    traced = {it.name for it in slots if isinstance(it, TracedSlot)}
    names = [*traced, *(it.name for it in slots if isinstance(it, Slot))]
    return len(set(names)) == len(names) and bool(traced) == needs_trace


def load_weights(model: nn.Module, matching: Matching, values: Mapping[str, Tensor]) -> None:
    tensors = tensors_of(model)
    with torch.no_grad():
        for operand, slot in matching.items():
            tensors[slot.name].copy_(slot.arrange(values[operand], tensors[slot.name]))
    model.load_state_dict(model.state_dict())  # a candidate may repack its weights in a hook


def _orders(shape: Sequence[int], tensor: Tensor) -> Iterator[tuple[int, ...]]:
    if tensor.numel() != math.prod(shape):
        return
    if len(shape) == 1:
        yield (0,)
        return
    fitting = [it for it in _ORDERS if _is_grouping(tensor.shape, [shape[axis] for axis in it])]
    fitting = fitting or [
        it for it in _COLUMNS_FIRST if _is_grouping(tensor.shape, [shape[axis] for axis in it])
    ]
    # Orders that differ only in axes of one element are the same.
    moving = {tuple(axis for axis in it if shape[axis] > 1): it for it in fitting or _ORDERS}
    yield from moving.values()


def _is_grouping(shape: Sequence[int], axes: Sequence[int]) -> bool:
    """Whether each size of the shape is a product of neighbouring axes."""
    return set(accumulate(shape, mul)) <= {1, *accumulate(axes, mul)}


def _unlikeness(name: str, tensor: Tensor, operand: str, shape: Sequence[int]) -> tuple[bool, ...]:
    stage, _, role = operand.partition("_")
    name = name.lower()
    return (
        not isinstance(tensor, nn.Parameter),
        ("bias" in name) != (role == "bias"),
        not any(hint in name for hint in _HINTS[stage]),
        tensor.shape != shape,
    )


def _listed(shapes: Mapping[str, tuple[int, ...]]) -> str:
    return ", ".join(f"{name} {shape}" for name, shape in shapes.items()) or "no tensors"
