"""One instance of a candidate with one matching of its weights, its data, and its right answer."""

import math
import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from sepconv.layout import Shape
from sepconv.request import Operands
from sepconv.verify.candidates.candidate import Candidate
from sepconv.verify.candidates.memory import GUARD_ELEMENTS
from sepconv.verify.candidates.space import case_of, elements_of
from sepconv.verify.candidates.trial import Failure, Refusal, Trial
from sepconv.verify.candidates.weights import Traces, load_weights, matchings, tensors_of
from sepconv.verify.candidates.wrong_map import WrongMap, map_wrong
from sepconv.verify.cases import map_operands
from sepconv.verify.gradients import libraries_off
from sepconv.verify.oracle import Arithmetic, expect_in_parts
from sepconv.verify.storage import GuardedTensor, Placement, same_bits

LARGE_ELEMENTS = 2**19  # beyond this a case gets fewer rounds, and its oracle runs on the device
# A candidate may do all that nn.Conv2d or a tensor core does.
ALLOWED = Arithmetic(tf32=True, stepwise=True, truncates=True)

Fill = Callable[[Tensor, torch.Generator], object]


def signed(tensor: Tensor, generator: torch.Generator) -> None:
    tensor.normal_(generator=generator)


def integers(tensor: Tensor, generator: torch.Generator) -> None:
    """-2, -1, 1 or 2. A zero could hide a fault in a case of a few elements."""
    tensor.random_(-2, 2, generator=generator).add_(tensor >= 0)


class Run:
    def __init__(self, candidate: Candidate, trial: Trial, traces: Traces, choice: int) -> None:
        """`choice` is the index of a matching."""
        self.candidate, self.trial, device = candidate, trial, candidate.device
        case = case_of(candidate.problem, trial)
        self.is_other_type = trial.dtype is not None
        self.case = case = replace(case, dtype=getattr(torch, trial.dtype)) if trial.dtype else case
        self.is_large = elements_of(case) > LARGE_ELEMENTS
        shapes = {name: shape for name, shape in case.shapes().items() if name != "input"}

        random.seed(trial.seed)
        torch.manual_seed(trial.seed)
        self.model = candidate.build(trial, case.dtype)
        found = matchings(self.model, shapes, traces)
        self.matching, self.choices = found[choice], len(found)

        self._generator = torch.Generator(device).manual_seed(trial.seed)
        self.weights = {
            name: torch.empty(shape, dtype=case.dtype, device=device)
            for name, shape in shapes.items()
        }
        self.new_input(case.input_shape)
        self.refill(signed)

    def new_input(self, shape: Shape) -> None:
        """It is NaN until it is filled."""
        self.case = replace(self.case, input_shape=shape)
        place = Placement(self.trial.channels_last).strides_and_offset(shape)
        # compute-sanitizer would take a guard for a part of the tensor.
        guard = 0 if self.trial.check == "sanitize" else GUARD_ELEMENTS
        self.guarded = GuardedTensor(
            shape, *place, guard, dtype=self.case.dtype, device=self.candidate.device
        )
        self.input = self.guarded.tensor

    def fill(self, tensor: Tensor, how: Fill = signed) -> Tensor:
        how(tensor.data, self._generator)  # through .data, so that its version does not tell
        return tensor

    def refill_weights(self, how: Fill = signed) -> None:
        for values in self.weights.values():
            self.fill(values, how)
        self.load_weights()

    def load_weights(self) -> None:
        with self.candidate.running("load_state_dict"):
            load_weights(self.model, self.matching, self.weights)

    def refill(self, how: Fill) -> None:
        self.fill(self.input, how)
        self.refill_weights(how)

    def operands(self) -> Operands:
        operands = Operands(self.input.detach(), **self.weights)
        return operands if self.is_large else map_operands(Tensor.cpu, operands)

    def libraries(self) -> AbstractContextManager[None]:
        """For a candidate that calls PyTorch: cuDNN rounds a layer of one channel to TF32."""
        is_as_in_use = self.is_large and self.case.input_shape[1] > 1
        return nullcontext() if is_as_in_use else libraries_off()

    def call(self, around: AbstractContextManager[object] | None = None) -> Tensor:
        """Calls forward, and checks all but the values."""
        tensors = tensors_of(self.model)
        held = {slot.name: tensors[slot.name].detach() for slot in self.matching.values()}
        held["the input"] = self.input.detach()
        before = {name: tensor.clone() for name, tensor in held.items()}
        guards = torch.cat(self.guarded.guards)
        self.candidate.wait()
        with self.libraries(), self.candidate.running("forward"), around or nullcontext():
            output = self.model(self.input)
        tensors = {**tensors_of(self.model), "the input": self.input}
        for name, tensor in held.items():
            if name not in tensors or tensors[name].numel() != tensor.numel():
                raise Failure("changed input", f"forward removed or resized {name}")
            if not same_bits(tensor, before[name]):
                raise Failure("changed input", f"forward changed {name}")
        if self.input.shape != self.case.input_shape:
            raise Failure("changed input", "forward changed the shape of the input")
        if not same_bits(torch.cat(self.guarded.guards), guards):
            raise Failure("out-of-bounds write", "forward wrote to memory beside the input")
        return self.as_output(output)

    def as_output(self, output: object) -> Tensor:
        if not isinstance(output, Tensor):
            raise Failure("wrong type", f"forward returned {type(output).__name__}, not a tensor")
        if output.layout != torch.strided:
            raise Failure("wrong type", f"the output is {output.layout}, not a dense tensor")
        if output.shape != (shape := self.case.output_shape):
            raise Failure("wrong shape", f"the output is {_x(output.shape)}, not {_x(shape)}")
        if (output.dtype, output.device) != (self.input.dtype, self.input.device):
            message = (
                f"the output is {output.dtype} on {output.device}, "
                f"not {self.input.dtype} on {self.input.device}"
            )
            raise Refusal(message) if self.is_other_type else Failure("wrong type", message)
        return output

    def wrong_in(self, output: Tensor, arithmetic: Arithmetic = ALLOWED) -> WrongMap | None:
        return map_wrong(output, expect_in_parts(self.operands(), self.case.options, arithmetic))

    def set_guards(self, value: float = math.nan) -> None:
        for guard in self.guarded.guards:
            guard.fill_(value)


def _x(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "a scalar"
