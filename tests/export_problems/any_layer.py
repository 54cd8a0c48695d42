"""A depthwise layer that other constructor arguments turn into any convolution."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, in_channels, out_channels, kernel_size, groups, **options):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, groups=groups, **options)

    def forward(self, x):
        return self.conv(x)


def get_inputs():
    return [torch.rand(3, 3, 7, 7)]


def get_init_inputs():
    return [3, 3, 3, 3]
