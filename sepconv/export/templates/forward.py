"""How an exported ModelNew calls its extension."""

import typing

import torch


def run_conv_layers(
    extension: typing.Any, input: torch.Tensor, *modules: torch.nn.Module
) -> torch.Tensor:
    """What the modules compute, one after the other. Their attributes are read on every call."""
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace cannot record the extension's kernels")
    layers = plain_conv_layers(modules)
    tensors: list[typing.Any] = [input]
    geometries = []
    for layer in layers:
        tensors += [layer.weight, layer.bias]
        geometries.append((layer.stride, layer.padding, layer.dilation, layer.groups))
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
        tensors = [it.to(dtype) if _autocast_takes(it) else it for it in tensors]
    if torch.is_grad_enabled():
        return typing.cast(torch.Tensor, _ConvLayers.apply(extension, geometries, *tensors))
    return _launch_conv_layers(extension, geometries, *tensors)


def plain_conv_layers(modules: typing.Iterable[torch.nn.Module]) -> list[torch.nn.Conv2d]:
    """The layers that the modules run. The modules are never called, so they may do no more."""
    layers = []
    for module in modules:
        kind = type(module)
        has_forward_hook = module._forward_pre_hooks or module._forward_hooks
        has_hook = has_forward_hook or module._backward_pre_hooks or module._backward_hooks
        if has_hook or "forward" in vars(module):
            raise RuntimeError(f"a hook or a replaced forward of this {kind.__name__} cannot run")
        if kind is torch.nn.Sequential:
            layers += plain_conv_layers(typing.cast(torch.nn.Sequential, module))
        elif type(module) is torch.nn.Conv2d and module.padding_mode == "zeros":
            layers.append(module)
        elif kind is not torch.nn.Identity:
            raise RuntimeError(f"the kernels replace only nn.Conv2d with zero padding: {module}")
    return layers


def _autocast_takes(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64


def _is_pointwise_layer(weight: torch.Tensor, geometry: typing.Any) -> bool:
    stride, padding, _, groups = geometry
    is_unpadded = padding in ((0, 0), "same", "valid")
    return bool(weight.shape[2:] == stride == (1, 1) and groups == 1 and is_unpadded)


def _launch_conv_layers(
    extension: typing.Any, geometries: list[typing.Any], x: torch.Tensor, *parameters: typing.Any
) -> torch.Tensor:
    tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    stages = list(zip(parameters[::2], parameters[1::2], geometries, strict=True))
    while stages:
        weight, bias, geometry = stages.pop(0)
        is_depthwise = weight.shape[1] == 1
        if is_depthwise and stages and _is_pointwise_layer(stages[0][0], stages[0][2]):
            pointwise = stages.pop(0)[:2]
            x = extension.separable_conv2d_cuda(x, weight, bias, *geometry, *pointwise, tf32)
        elif _is_pointwise_layer(weight, geometry):
            x = extension.pointwise_conv2d_cuda(x, weight, bias, tf32)
        elif is_depthwise:
            x = extension.depthwise_conv2d_cuda(x, weight, bias, *geometry)
        else:
            x = extension.grouped_conv2d_cuda(x, weight, bias, *geometry, tf32)
    return x


class _ConvLayers(torch.autograd.Function):
    """Our kernels forward. Backward runs the layers again in PyTorch and differentiates that."""

    @staticmethod
    def forward(
        ctx: typing.Any, extension: typing.Any, geometries: list[typing.Any], *tensors: typing.Any
    ) -> torch.Tensor:
        ctx.geometries = geometries
        ctx.save_for_backward(*tensors)
        return _launch_conv_layers(extension, geometries, *tensors)

    @staticmethod
    def backward(ctx: typing.Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        is_differentiated_again = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast("cuda", enabled=False):
            # Aliases keep this pass from running the tensors' own hooks.
            tensors: list[typing.Any] = [
                it if it is None else it.view_as(it) for it in ctx.saved_tensors
            ]
            x = tensors[0]
            stages = zip(tensors[1::2], tensors[2::2], ctx.geometries, strict=True)
            for weight, bias, geometry in stages:
                x = torch.conv2d(x, weight, bias, *geometry)
            wanted = [it for it, is_needed in zip(tensors, needed, strict=True) if is_needed]
            found = iter(
                torch.autograd.grad(x, wanted, gradient, create_graph=is_differentiated_again)
            )
        return None, None, *(next(found) if is_needed else None for is_needed in needed)
