"""As in KernelBench's problem 85, out_channels and groups are passed and have no effect."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(
        self,
        in_channels,
        out_channels,
        kernel_size_h,
        kernel_size_w,
        stride_h=1,
        stride_w=1,
        padding_h=0,
        padding_w=0,
        dilation_h=1,
        dilation_w=1,
        groups=1,
        bias=False,
    ):
        super().__init__()
        size, stride = (kernel_size_h, kernel_size_w), (stride_h, stride_w)
        padding, dilation = (padding_h, padding_w), (dilation_h, dilation_w)
        self.conv = nn.Conv2d(
            in_channels, in_channels, size, stride, padding, dilation, in_channels, bias
        )

    def forward(self, x):
        return self.conv(x)


def get_inputs():
    return [torch.rand(2, 6, 16, 32)]


def get_init_inputs():
    return [6, 6, 3, 7, 1, 1, 0, 0, 1, 1, 6]
