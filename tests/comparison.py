"""Compares a converted model with its original."""

import copy

import torch
from timm.layers import Conv2dSame
from torch import nn

import sepconv


def small_model():
    """Has each kind of converted layer, and no kink at which rounding could change a gradient."""
    return nn.Sequential(
        nn.Conv2d(3, 8, 1),
        nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False),
        nn.GroupNorm(2, 8),
        nn.SiLU(),
        Conv2dSame(8, 8, 3, stride=2, groups=8),
        nn.Flatten(2),
        nn.Conv1d(8, 8, 3, padding=1, groups=8),
    )


def converted_copy(model):
    return sepconv.convert(copy.deepcopy(model))


def launched(calls):
    return [call.kernel for call in calls if call.kernel]


def kernels_of(model, input):
    with sepconv.record() as calls:
        model(input)
    return launched(calls)


def step(model, input, run=None):
    """The output, and the gradients of the input and the parameters. `run` stands for the model."""
    model.zero_grad()
    input = input.detach().requires_grad_()
    output = (model if run is None else run)(input)
    output.sin().sum().backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {"output": output.detach(), "input": input.grad, **gradients}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def assert_same_step(ours, plain, input, run=None):
    """Also checks that our kernels took part."""
    with sepconv.record() as calls:
        results = step(ours, input, run)
    assert launched(calls)
    assert_close(results, step(plain, input))
