"""The kernels that the library would run for a problem, and their launches."""

import sys
from contextlib import redirect_stdout
from typing import NamedTuple

import torch

from sepconv.describe import describe
from sepconv.dispatch import allows_tf32
from sepconv.errors import ProblemFileError, UnsupportedError
from sepconv.plan import DeviceLimits, Plan
from sepconv.problem import Problem
from sepconv.problem_file import ProblemFile
from sepconv.problem_layers import OnMeta
from sepconv.request import Operands, Options
from sepconv.runtime.source import instantiation
from sepconv.variants import VARIANTS, Choice, choose

_WITHOUT_PYTORCH = ("fused", "naive")  # the best first; `fused` has a sibling for every operator


class Tuned(NamedTuple):
    problem: Problem
    reason: str
    launches: dict[int, Plan]  # of one build, by batch; the problem's own comes first

    @property
    def plan(self) -> Plan:
        return self.launches[self.problem.input.shape[0]]


def problem_of(file: ProblemFile, device: DeviceLimits) -> Problem:
    """The call that the file's Model makes on its own input, once both are moved to a GPU."""

    def moved(tensor: torch.Tensor | None) -> torch.Tensor | None:
        # As in a move, a slice or an expanded tensor becomes dense and keeps the order of its axes.
        return tensor if tensor is None else tensor.to("meta", file.dtype, copy=True)

    with OnMeta(), redirect_stdout(sys.stderr):
        model, tensors = file.build(), list(file.module.get_inputs())
    if file.operator == "pointwise":
        tensors, options = [*tensors, None, None], Options()
    else:
        options = file.layers[0].options
    for layer in file.layers:
        module = model.get_submodule(layer.name)
        tensors += [module.weight, module.bias]
    input, *parameters = map(moved, tensors)
    assert input is not None
    tf32 = device.has_tensor_cores and allows_tf32()
    return describe(Operands(input, *parameters), options, tf32)


def tuned_kernels(problem: Problem, device: DeviceLimits) -> list[Tuned]:
    """One kernel, or one for each stage where two launches are faster."""
    choice = _our_choice(problem, device)
    if choice is None:
        return [it for stage in problem.stages() for it in tuned_kernels(stage, device)]
    assert choice.plan is not None
    batch = problem.input.shape[0]
    launches = {batch: choice.plan}
    # With the powers of two below it, a few launches add up to any other batch.
    for bits in reversed(range((batch - 1).bit_length())):
        if plan := _plan_with_same_build(choice, problem.with_batch(2**bits), device):
            launches[2**bits] = plan
    return [Tuned(problem, choice.reason, launches)]


def _our_choice(problem: Problem, device: DeviceLimits) -> Choice | None:
    choice = choose("auto", problem, device)
    if choice is None or choice.plan is not None:
        return choice
    for name in _WITHOUT_PYTORCH:
        try:
            ours = choose(name, problem, device)
        except UnsupportedError:
            continue
        reason = f"it is our best kernel where the library would call PyTorch ({choice.reason})"
        return ours and ours._replace(reason=reason)
    raise ProblemFileError(f"no kernel can run it: {choice.reason}")


def _plan_with_same_build(choice: Choice, problem: Problem, device: DeviceLimits) -> Plan | None:
    assert choice.plan is not None
    variant, build = VARIANTS[choice.variant], instantiation(choice.plan)
    own = _our_choice(problem, device)
    plans = (own and own.plan, variant.plan(problem, device), *variant.candidates(problem, device))
    fitting = (it for it in plans if it and not it.exceeded_limit(device))
    return next((it for it in fitting if instantiation(it) == build), None)
