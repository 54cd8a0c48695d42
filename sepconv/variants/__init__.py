"""The registry of variants, and the choice among them."""

from dataclasses import replace
from typing import NamedTuple

from sepconv.errors import UnsupportedError
from sepconv.plan import DeviceLimits, Plan
from sepconv.problem import Problem
from sepconv.settings import variant_setting
from sepconv.tiling.products.typical import batch_thresholds
from sepconv.tuning.lookup import entry_for, offered_plans
from sepconv.tuning.table import PYTORCH, RULES, TWO_STAGES, Entry
from sepconv.variants import auto, fused, naive, register, tensorcore, tiled
from sepconv.variants.variant import Preference, Variant

VARIANTS: dict[str, Variant] = {
    module.VARIANT.name: module.VARIANT for module in (naive, tiled, register, fused, tensorcore)
}
NAMES = ("auto", *VARIANTS, "torch")
LARGE_TENSOR = 2**28  # elements; no depthwise rule has a threshold beyond this
EMPTY_INPUT = "the input is empty, so there is nothing to launch"


class Choice(NamedTuple):
    variant: str
    plan: Plan | None  # None hands the call to PyTorch
    reason: str


def variant_name(argument: str | None) -> str:
    """The variant that a `variant=` argument and the environment ask for."""
    if argument is None or argument == "":
        return _parse("SEPCONV_VARIANT", variant_setting() or "")
    if not isinstance(argument, str):
        raise TypeError(f"variant must be a string or None, but got {argument!r}")
    return _parse("variant", argument)


def _parse(origin: str, text: str) -> str:
    name = text.strip().lower() or "auto"
    if name not in NAMES:
        choices = f"{', '.join(NAMES[:-1])} or {NAMES[-1]}"
        raise ValueError(f"{origin}={text!r} is not a variant; choose {choices}")
    return name


def choose(requested: str, problem: Problem, device: DeviceLimits) -> Choice | None:
    """What runs the problem, or None if its two stages are to be chosen for one by one."""
    if problem.input.elements == 0:
        return Choice("torch", None, EMPTY_INPUT)
    if requested == "auto" and (entry := entry_for(problem, device)):
        return _tuned(entry, problem, device)
    candidate = (
        auto.preference(problem, device) if requested == "auto" else _forced(requested, problem)
    )
    if candidate is None:
        return None
    name, reason, planner = candidate
    if name == "torch":
        return Choice(name, None, reason)

    variant = VARIANTS[name]
    refusal = variant.refusal(problem, device)
    if refusal is None:
        plan = (planner or variant.plan)(problem, device)
        refusal = plan.exceeded_limit(device)
        if refusal is None:
            return Choice(name, plan, reason)
    if requested == "auto":
        return Choice("torch", None, f"{name} cannot run this call: {refusal}")
    raise UnsupportedError(
        f"variant {requested!r} cannot run this call: {refusal}; use auto or torch"
    )


def plans_of(requested: str, problem: Problem, device: DeviceLimits) -> list[Plan]:
    """The launches that the problem would make."""
    choice = choose(requested, problem, device)
    if choice is None:
        return [plan for stage in problem.stages() for plan in plans_of(requested, stage, device)]
    return [] if choice.plan is None else [choice.plan]


def plans_for_any_batch(problem: Problem, device: DeviceLimits) -> list[Plan]:
    """A plan for each build that `auto` may need when the batch changes."""
    problems = [problem.with_batch(batch) for batch in _telling_batches(problem, device)]
    choices = [choose("auto", it, device) for it in problems]
    plans = [choice.plan for choice in choices if choice and choice.plan]
    if None in choices:  # each stage has thresholds of its own
        plans += [it for stage in problem.stages() for it in plans_for_any_batch(stage, device)]
    return list({repr(plan.constants): plan for plan in plans}.values())


def _telling_batches(problem: Problem, device: DeviceLimits) -> set[int]:
    """A batch from each range that has a choice of its own."""
    one = problem.with_batch(1)
    elements = max(it.elements for it in (one.input, one.intermediate, one.output))
    most = max(1, LARGE_TENSOR // elements)
    # A batch of one has no stride, so its build may suit no other.
    batches = {problem.input.shape[0], 1, 2}
    batches.update(batch_thresholds(problem) if problem.pointwise else [most])
    if entry_for(problem, device):
        batches.update(2**bits for bits in range(most.bit_length()))
    return batches


def _tuned(entry: Entry, problem: Problem, device: DeviceLimits) -> Choice | None:
    table = f"the tuning table (batch {entry.batch})"
    if entry.variant == TWO_STAGES and problem.operator == "separable":
        return None
    if entry.variant == PYTORCH:
        return Choice("torch", None, f"{table} chose it")
    variant = VARIANTS.get(entry.variant)
    if variant and (plans := offered_plans(variant, problem, device)):
        if plan := plans.get((entry.kernel, entry.tile)):
            return Choice(variant.name, plan, f"{table} chose it")
        reason = f"{table} chose the variant, whose rule replaces a tile that is not on offer"
        return Choice(variant.name, next(iter(plans.values())), reason)
    choice = choose("auto", problem, replace(device, name=""))
    if choice is None or entry.variant != RULES:
        return choice
    return choice._replace(reason=f"{table} keeps the rules' choice: {choice.reason}")


def _forced(name: str, problem: Problem) -> Preference | None:
    operator = problem.operator
    if name == "torch" or operator in VARIANTS[name].kernels:
        return Preference(name, "requested")
    siblings = VARIANTS[name].siblings
    if operator in siblings:
        reason = f"{name} has no {operator} kernel, and this is its sibling"
        return Preference(siblings[operator], reason)
    return None
