"""The ways of running a problem that are timed against each other."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sepconv import matrix_product
from sepconv.plan import DeviceLimits, Plan
from sepconv.problem import Problem
from sepconv.reference import convolve_with_pytorch
from sepconv.request import Operands, Options
from sepconv.runtime import Backend
from sepconv.tuning.lookup import offered_plans
from sepconv.tuning.table import PYTORCH, TWO_STAGES
from sepconv.variants import VARIANTS, choose

Convolve = Callable[[Operands], Tensor]


@dataclass(frozen=True)
class Contender:
    """A launch, a hand-over to PyTorch, or two stages that are each one of those."""

    variant: str
    problem: Problem
    plan: Plan | None = None
    stages: tuple["Contender", ...] = ()

    @property
    def kernel(self) -> str:
        return self.plan.kernel.name if self.plan else ""

    @property
    def tile(self) -> str:
        return self.plan.tile if self.plan else ""

    @property
    def label(self) -> str:
        name = self.kernel or self.variant
        return f"{name} ({self.tile})" if self.tile else name

    @property
    def steps(self) -> tuple["Contender", ...]:
        return self.stages or (self,)

    @property
    def python_calls(self) -> int:
        if self.stages:
            return sum(stage.python_calls for stage in self.stages)
        if self.plan:
            return 1
        depthwise, pointwise = self.problem.depthwise, self.problem.pointwise
        calls: list[object] = [depthwise, depthwise.activation] if depthwise else []
        calls += [pointwise, pointwise.residual, pointwise.activation] if pointwise else []
        return sum(call is not None for call in calls)

    def load(self, backend: Backend, options: Options) -> Convolve:
        if self.stages:
            first, second = (stage.load(backend, options) for stage in self.stages)
            # PyTorch's intermediate might not have the layout that the second stage expects.
            is_nhwc = self.stages[0].problem.channels_last
            layout = torch.channels_last if is_nhwc else torch.contiguous_format
            return lambda it: second(
                it.pointwise_stage(first(it.depthwise_stage()).contiguous(memory_format=layout))
            )
        if self.plan is None:
            is_product = matrix_product.applies(self.problem)
            compute = matrix_product.multiply if is_product else convolve_with_pytorch
            return lambda operands: compute(operands, options)
        launch, view = backend.load(self.plan), self.problem.output

        def convolve(operands: Operands) -> Tensor:
            output = operands.input.new_empty_strided(view.shape, view.strides)
            launch(operands, output)
            return output

        return convolve


def contenders_for(
    problem: Problem, device: DeviceLimits, variants: Collection[str]
) -> list[Contender]:
    """The rules' choice, then the rest. The tuner fills in the stages once it has tuned them."""
    choice = choose("auto", problem, replace(device, name=""))
    two_stages = Contender(TWO_STAGES, problem)
    found = [two_stages if choice is None else Contender(choice.variant, problem, choice.plan)]
    for name, variant in VARIANTS.items():
        if name in variants:
            plans = offered_plans(variant, problem, device).values()
            found += [Contender(name, problem, plan) for plan in plans]
    # A run with fewer variants must not displace a stored winner unseen.
    if stored := choose("auto", problem, device):
        found.append(Contender(stored.variant, problem, stored.plan))
    if PYTORCH in variants:
        found.append(Contender(PYTORCH, problem))
    if problem.operator == "separable":
        found.append(two_stages)

    # One launch under two names is timed once, under the first.
    launches = [(it.variant, it.plan and replace(it.plan, tile="")) for it in found]
    return [it for index, it in enumerate(found) if launches[index] not in launches[:index]]
