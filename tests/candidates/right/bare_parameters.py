"""For separable.py. Its parameters have other names, shapes and order, and some go unused."""

import torch
import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, channels, outputs, size, stride=1, padding=0, dilation=1, bias=False):
        super().__init__()
        self.size, self.has_bias = size, bias
        self.geometry = (stride, padding, dilation, channels)
        self.register_buffer("ones", torch.ones(outputs))
        self.late = nn.Parameter(torch.randn(outputs))
        self.mix = nn.Parameter(torch.randn(channels, outputs))
        self.early = nn.Parameter(torch.randn(channels))
        self.taps = nn.Parameter(torch.randn(channels * size * size))

    def forward(self, x):
        taps = self.taps.view(-1, 1, self.size, self.size)
        middle = F.conv2d(x, taps, self.early if self.has_bias else None, *self.geometry)
        sums = middle.permute(0, 2, 3, 1) @ self.mix * self.ones
        return (sums + self.late if self.has_bias else sums).permute(0, 3, 1, 2)
