"""For separable.py. One parameter has flipped filters, padded rows of weights, and the biases."""

import torch
import torch.nn.functional as F
from torch import nn


class ModelNew(nn.Module):
    def __init__(
        self, in_channels, out_channels, kernel_size, stride=1, padding=0, dilation=1, bias=False
    ):
        super().__init__()
        self.geometry = (stride, padding, dilation, in_channels)
        depthwise = nn.Conv2d(in_channels, in_channels, kernel_size, *self.geometry, bias)
        pointwise = nn.Conv2d(in_channels, out_channels, 1, bias=bias)
        rows = F.pad(pointwise.weight.flatten(1), (0, -in_channels % 8))
        parts = [depthwise.weight.flip(2, 3), rows, *[depthwise.bias, pointwise.bias] * bias]
        self.shapes = [part.shape for part in parts]
        self.packed = nn.Parameter(torch.cat([part.detach().flatten() for part in parts]))

    def forward(self, x):
        parts = self.packed.split([shape.numel() for shape in self.shapes])
        filters, rows, *biases = map(torch.reshape, parts, self.shapes)
        (first, second), channels = biases or (None, None), x.shape[1]
        x = F.conv2d(x, filters.flip(2, 3), first, *self.geometry)
        return F.conv2d(x, rows[:, :channels][..., None, None], second)
