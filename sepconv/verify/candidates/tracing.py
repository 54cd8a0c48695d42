"""Finds weights that a candidate pads, packs or reorders, by following their initial values.

KernelBench seeds both constructors alike, so a candidate written for it starts with Model's values.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from sepconv.errors import ProblemFileError
from sepconv.verify.candidates.candidate import Candidate
from sepconv.verify.candidates.space import stages_of
from sepconv.verify.candidates.trial import Trial
from sepconv.verify.candidates.weights import TracedSlot, Traces, slots_for, tensors_of

_SEEDS = (1, 2)  # under one, a large weight has some value twice


def trace_weights(candidate: Candidate, trial: Trial) -> Traces:
    """Only the places that a weight's size and shape do not already suggest."""
    problem = candidate.problem
    try:
        references = _under_each_seed(partial(problem.build, trial.arguments))
    except ProblemFileError:  # it may ask for a GPU, and there is none
        return {}
    models = _under_each_seed(partial(candidate.build, trial, torch.float32))
    held = _keys(*map(tensors_of, models))
    layers = problem.layers_for(trial.arguments, trial.input_shape)
    weights = (
        {
            f"{stage}_{role}": tensor
            for stage, layer in zip(stages_of(problem), layers, strict=True)
            for role, tensor in reference.get_submodule(layer.name).named_parameters()
        }
        for reference in references
    )
    traces = {}
    for operand, keys in _keys(*weights).items():
        known = {
            slot.name
            for slot in slots_for(models[0], operand, keys.shape)
            if slot.name in held and slot.arrange(keys, held[slot.name]).equal(held[slot.name])
        }
        if found := [it for it in _places(keys, held) if it.name not in known]:
            traces[operand] = found
    return traces


def _under_each_seed(build: Callable[[], nn.Module]) -> list[nn.Module]:
    models = []
    for seed in _SEEDS:
        torch.manual_seed(seed)
        models.append(build())
    return models


def _keys(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For each element, the bits of its two values as one integer."""
    return {
        name: _as_integers(tensor, second[name])
        for name, tensor in first.items()
        if name in second and tensor.shape == second[name].shape
    }


def _as_integers(first: Tensor, second: Tensor) -> Tensor:
    high, low = (it.detach().float().cpu().view(torch.int32).long() for it in (first, second))
    return (high << 32) + low


def _places(keys: Tensor, held: Mapping[str, Tensor]) -> Iterator[TracedSlot]:
    """In each tensor that has all of the keys."""
    ordered, indices = keys.flatten().sort()
    for name, tensor in held.items():
        flat = tensor.flatten()
        positions = torch.isin(flat, ordered).nonzero().flatten()
        sources = indices[torch.searchsorted(ordered, flat[positions])]
        if len(sources.unique()) == len(ordered):
            yield TracedSlot(name, positions, sources)
