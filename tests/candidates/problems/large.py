import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, in_channels, kernel_size, stride=1, padding=0, dilation=1, bias=False):
        super().__init__()
        geometry = (kernel_size, stride, padding, dilation)
        self.conv = nn.Conv2d(in_channels, in_channels, *geometry, in_channels, bias)

    def forward(self, x):
        return self.conv(x)


def get_inputs():
    return [torch.rand(4, 4, 200, 200)]


def get_init_inputs():
    return [4, 3, 1, 0]
