"""A wide NHWC layer whose rows split sectors, for which `auto` takes a relay of paired blocks."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.pointwise = nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, x):
        return self.pointwise(x)


def get_inputs():
    return [torch.rand(32, 364, 28, 28).contiguous(memory_format=torch.channels_last)]


def get_init_inputs():
    return [364, 384]
