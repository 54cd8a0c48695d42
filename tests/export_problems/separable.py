"""A block that `auto` fuses, with bulk copies of both factors."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(
        self, in_channels, out_channels, kernel_size, stride=1, padding=1, dilation=1, bias=True
    ):
        super().__init__()
        self.depthwise = nn.Conv2d(
            in_channels, in_channels, kernel_size, stride, padding, dilation, in_channels, bias
        )
        self.pointwise = nn.Conv2d(in_channels, out_channels, 1, bias=bias)

    def forward(self, x):
        x = self.depthwise(x)
        return self.pointwise(x)


def get_inputs():
    return [torch.rand(4, 32, 8, 32)]


def get_init_inputs():
    return [32, 16, 3]
