"""A right ModelNew for depthwise.py. Each wrong candidate beside it adds one fault."""

import torch.nn.functional as F
from torch import nn


class Depthwise(nn.Module):
    def __init__(self, in_channels, kernel_size, stride=1, padding=0, dilation=1, bias=False):
        super().__init__()
        size = self.filter_size(kernel_size)
        self.conv = nn.Conv2d(
            in_channels, in_channels, size, stride, padding, dilation, in_channels, bias
        )

    def filter_size(self, kernel_size):
        return kernel_size

    def convolve(self, x, **changes):
        names = ("weight", "bias", "stride", "padding", "dilation", "groups")
        return F.conv2d(x, **{name: getattr(self.conv, name) for name in names} | changes)

    def forward(self, x):
        return self.convolve(x)
