"""Workloads from the depthwise and pointwise layers of a timm or torchvision model."""

import difflib
import importlib
import importlib.util
import inspect
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sepconv.bench.workloads import Workload, WorkloadError
from sepconv.classify import operator_of
from sepconv.layout import suggests_channels_last
from sepconv.padding import read_padding
from sepconv.request import Options, Pair, per_axis
from sepconv.verify.cases import Case
from sepconv.verify.storage import Placement

LIBRARIES = ("timm", "torchvision")
USUAL_INPUT = (3, 224, 224)


def model_workloads(name: str, batch: int, size: Pair | None) -> list[Workload]:
    """Each distinct layer once. One image runs on the CPU, which shows the real layouts."""
    model = create_model(name).eval()
    channels, height, width = image_shape(model, size)
    try:
        with torch.no_grad(), _Convolutions(batch) as seen:
            model(torch.zeros(1, channels, height, width))
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:
        raise WorkloadError(
            f"model {name!r} does not run on an image of {height}x{width}: {error}"
        ) from error
    if not seen.cases:
        raise WorkloadError(f"model {name!r} has no depthwise or pointwise convolution")
    group = f"{name}_{batch}x{height}x{width}"
    return [
        Workload(group, f"{name}_{case.operator}_{number}", case)
        for number, case in enumerate(seen.cases, 1)
    ]


def image_shape(model: nn.Module, size: Pair | None) -> tuple[int, int, int]:
    channels, *own_size = getattr(model, "pretrained_cfg", {}).get("input_size", USUAL_INPUT)
    height, width = size or own_size
    return channels, height, width


def create_model(name: str) -> nn.Module:
    """With random weights. Only listed names are passed on, since others can start a download."""
    prefix, _, bare = name.partition("/")
    wanted, bare = ((prefix,), bare) if prefix in LIBRARIES else (LIBRARIES, name)
    missing = [library for library in wanted if not _is_installed(library)]
    known: list[str] = []
    if "timm" in wanted and "timm" not in missing:
        timm = _import("timm")
        known += timm.list_models()
        if bare in known or bare in timm.list_pretrained():
            return cast(nn.Module, timm.create_model(bare, pretrained=False))
    if "torchvision" in wanted and "torchvision" not in missing:
        models = _import("torchvision").models
        known += models.list_models()
        if bare in models.list_models():
            builder = models.get_model_builder(bare)
            # Detection and segmentation models fetch their backbone's weights unless told not to.
            weights = {"weights", "weights_backbone"} & inspect.signature(builder).parameters.keys()
            return cast(nn.Module, builder(**dict.fromkeys(weights)))

    hints = [f"{library} is not installed (pip install {library})" for library in missing]
    if similar := difflib.get_close_matches(bare, known):
        hints.append(f"similar names are {', '.join(similar)}")
    raise WorkloadError("; ".join([f"no model {bare!r} in {' or '.join(wanted)}", *hints]))


def _is_installed(library: str) -> bool:
    return importlib.util.find_spec(library) is not None


def _import(library: str) -> ModuleType:
    try:
        return importlib.import_module(library)
    except (ImportError, RuntimeError, OSError) as error:  # such as a build for another torch
        raise WorkloadError(f"{library} is installed, but cannot be imported: {error}") from error


class _Convolutions(TorchFunctionMode):
    """Watches F.conv2d and not the modules, whose subclasses may pad or reshape on their own."""

    def __init__(self, batch: int) -> None:
        super().__init__()
        self._batch = batch
        self.cases: list[Case] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        case = self._case(*args, **(kwargs or {})) if func is torch.conv2d else None
        if case and case not in self.cases:
            self.cases.append(case)
        return result

    def _case(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Case | None:
        if input.dim() != 4:
            return None
        images, channels, height, width = input.shape
        shape = (images * self._batch, channels, height, width)
        out_channels, _, rows, cols = weight.shape
        padding = read_padding(padding)
        options = Options(per_axis("stride", stride), padding, per_axis("dilation", dilation))
        channels_last = suggests_channels_last(input.shape, input.stride())
        placements = {"input": Placement(channels_last)}

        operator = operator_of(channels, groups, (rows, cols), options)
        if operator == "pointwise":
            extras = frozenset([] if bias is None else ["pointwise_bias"])
            return Case(
                "pointwise", shape, (1, 1), 1, out_channels, extras=extras, placements=placements
            )
        if operator is None:
            return None
        return Case(
            "depthwise",
            shape,
            (rows, cols),
            multiplier=out_channels // channels,
            options=options,
            extras=frozenset([] if bias is None else ["depthwise_bias"]),
            placements=placements,
        )
