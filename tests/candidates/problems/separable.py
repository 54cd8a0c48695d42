import torch
from torch import nn


class Model(nn.Module):
    def __init__(
        self, in_channels, out_channels, kernel_size, stride=1, padding=0, dilation=1, bias=False
    ):
        super().__init__()
        geometry = (kernel_size, stride, padding, dilation)
        self.depthwise = nn.Conv2d(in_channels, in_channels, *geometry, in_channels, bias)
        self.pointwise = nn.Conv2d(in_channels, out_channels, 1, bias=bias)

    def forward(self, x):
        return self.pointwise(self.depthwise(x))


def get_inputs():
    return [torch.rand(2, 4, 32, 32)]


def get_init_inputs():
    return [4, 8, 3, 1, 1]
