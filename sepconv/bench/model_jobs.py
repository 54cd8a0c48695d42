"""Checks and times a whole model: its fused and converted forms, and the plain one beside them."""

import copy
import gc
import os
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

import sepconv
from sepconv.bench.model_layers import create_model, image_shape
from sepconv.bench.results import WRONG, FirstForward, ModelCell, ModelTime
from sepconv.bench.wall_clock import interleaved, queued_device_ms, seconds_of, synchronize
from sepconv.bench.workers import OUT_OF_MEMORY, failure_of
from sepconv.bench.workloads import CONFIGS, SEED
from sepconv.request import Pair

FORMS = {"inference": ("plain", "convert", "fuse"), "step": ("plain", "convert")}  # by task
MODES = ("eager", "compiled")

_BACKEND = "backend"  # a further form of compiled inference: the plain model under our backend
_TF32_EPSILON = 2.0**-10
_NUDGES = 3  # a form may differ from the plain model by this many times the effect of a nudge

_Iteration = Callable[[], list[Tensor]]


@dataclass(frozen=True)
class ModelJob:
    name: str
    config: str
    batch: int
    task: str
    mode: str
    size: Pair | None = None
    device: str = "cuda"
    run: str = ""

    def __str__(self) -> str:
        return f"{self.name} {self.config} batch {self.batch} {self.mode} {self.task}"

    def prepare(self) -> Callable[[], ModelCell]:
        torch.compiler.reset()  # earlier jobs would count towards the limit on recompilations
        model, input = self.model_and_input()
        _give_every_layer_an_effect(model, input)
        if self.task == "step":
            _train_without_dropout(model)
        expected = self._outcome(self._iteration(model, input))
        nudged = self._outcome(self._iteration(_nudged(model), input))
        bounds = [_NUDGES * _distance(*pair) for pair in zip(nudged, expected, strict=True)]

        iterations, forms = {}, {}
        for form in self._forms():
            try:
                iteration = self._iteration(self._in_mode(model, form), input)
                forms[form] = self._check(iteration, expected, bounds)
            except Exception as error:
                if (failure := failure_of(error)) == OUT_OF_MEMORY:
                    raise
                traceback.print_exc()
                forms[form] = ModelTime(failure=failure.reason)
            if not forms[form].failure:
                iterations[form] = iteration
        gc.collect()
        _release_memory()
        image = "x".join(map(str, input.shape[2:]))
        cell = ModelCell(
            self.run, self.name, image, self.config, self.batch, self.task, self.mode, forms
        )
        return partial(_measure, cell, iterations, input.is_cuda)

    def model_and_input(self) -> tuple[nn.Module, Tensor]:
        torch.manual_seed(SEED)
        dtype, layout = CONFIGS[self.config]
        model: Any = create_model(self.name).eval()
        input = torch.randn(self.batch, *image_shape(model, self.size), device=self.device)
        return model.to(self.device, dtype, memory_format=layout), input.to(
            dtype, memory_format=layout
        )

    def _forms(self) -> tuple[str, ...]:
        has_backend = (self.task, self.mode) == ("inference", "compiled")
        return (*FORMS[self.task], _BACKEND) if has_backend else FORMS[self.task]

    def _in_mode(self, model: nn.Module, form: str) -> Any:
        if self.mode != "compiled":
            return _in_form(model, form)
        backend: Any = sepconv.fusion.backend if form == _BACKEND else "inductor"
        return torch.compile(_in_form(model, form), backend=backend, dynamic=False)

    def _iteration(self, model: nn.Module, input: Tensor) -> _Iteration:
        """It returns the output and, in a step, the gradients of the parameters."""
        if self.task == "inference":
            return torch.no_grad()(lambda: [model(input)])
        parameters, grad = list(model.parameters()), None

        def step() -> list[Tensor]:
            nonlocal grad
            for parameter in parameters:
                parameter.grad = None
            output = model(input)
            if grad is None:
                seeded = torch.Generator().manual_seed(SEED)
                grad = torch.randn(output.shape, generator=seeded).to(output)
            output.backward(grad)
            return [output.detach(), *(it.grad for it in parameters if it.grad is not None)]

        return step

    def _outcome(self, iteration: _Iteration) -> list[Tensor]:
        """The output, and all gradients as one vector."""
        output, *gradients = (it.flatten().float() for it in iteration())
        outcome = [output, torch.cat(gradients)] if gradients else [output]
        _release_memory()
        return outcome

    def _check(
        self, iteration: _Iteration, expected: list[Tensor], bounds: list[float]
    ) -> ModelTime:
        iteration()  # the first one compiles, and may take another path
        with sepconv.record() as calls:
            actual = self._outcome(iteration)
        shares = [
            _distance(a, b) / bound for a, b, bound in zip(actual, expected, bounds, strict=True)
        ]
        for what, share in zip(("output", "gradient"), shares, strict=False):
            if not share <= 1:
                return ModelTime(
                    failure=f"{WRONG}: the {what} is off by {share:.3g} times its bound"
                )
        launches = sum(call.kernel is not None for call in calls)
        return ModelTime(
            launches=launches, hand_overs=len(calls) - launches, error=round(max(shares), 3)
        )


@dataclass(frozen=True)
class FirstForwardJob:
    """It needs a process that has run nothing before."""

    job: ModelJob
    form: str
    cache: str  # an empty folder

    def __str__(self) -> str:
        return f"{self.job.name} first forward, {self.form}"

    def prepare(self) -> Callable[[], FirstForward]:
        # The driver keeps a cache of NVRTC's work too, which would flatter the figure.
        os.environ.update(
            SEPCONV_CACHE_DIR=tempfile.mkdtemp(dir=self.cache), CUDA_CACHE_DISABLE="1"
        )
        job = self.job
        model, input = job.model_and_input()
        synchronize()

        def measure() -> FirstForward:
            seconds = seconds_of(torch.no_grad()(lambda: _in_form(model, self.form)(input)), 1)
            return FirstForward(
                job.run, job.name, job.config, job.batch, self.form, round(seconds, 2)
            )

        return measure


def _in_form(model: nn.Module, form: str) -> nn.Module:
    if form == "fuse":
        return sepconv.fuse(model)
    return sepconv.convert(copy.deepcopy(model)) if form == "convert" else model


@torch.no_grad()
def _give_every_layer_an_effect(model: nn.Module, input: Tensor) -> None:
    """A new model's layer scales are near zero, and its norms let the signal die away."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.add_(torch.rand_like(parameter) / 2)
    for module in model.modules():
        # With sums centred on ReLU's kink, rounding alone would change the whole gradient.
        if isinstance(module, nn.BatchNorm2d) and module.bias is not None:
            module.bias.add_(1)
    update_bn([input], model)


def _train_without_dropout(model: nn.Module) -> None:
    """Compiled code would draw other random numbers, which no check could follow."""
    for module in model.modules():
        module.training = getattr(module, "track_running_stats", False)


@torch.no_grad()
def _nudged(model: nn.Module) -> nn.Module:
    """A copy whose parameters are off by a rounding step, to show how far rounding carries."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        epsilon = max(torch.finfo(parameter.dtype).eps, _TF32_EPSILON)
        parameter.mul_(1 + epsilon * torch.randint_like(parameter, -1, 2))
    return model


def _distance(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm())


def _measure(cell: ModelCell, iterations: dict[str, _Iteration], on_gpu: bool) -> ModelCell:
    for form, (us, spread) in interleaved(iterations).items():
        device_ms = round(queued_device_ms(iterations[form], us / 1e6), 3) if on_gpu else None
        cell.forms[form] = replace(
            cell.forms[form], ms=round(us / 1000, 3), spread=round(spread, 4), device_ms=device_ms
        )
    iterations.clear()
    _release_memory()
    return cell


def _release_memory() -> None:
    """The other workers share the GPU."""
    synchronize()
    torch.cuda.empty_cache()
