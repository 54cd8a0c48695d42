"""A square depthwise filter on wide images, with the sizes of KernelBench's problem 84.

`out_channels` may be any multiple of `in_channels`.
"""

import torch
from torch import nn

batch_size = 64
in_channels = 128
height = 256
width = 512
out_channels = 128
kernel_size = 3
stride = 1
padding = 0


class Model(nn.Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int = 0,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.conv2d = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, groups=in_channels, bias=bias
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.conv2d(x)


def get_inputs() -> list[torch.Tensor]:
    return [torch.rand(batch_size, in_channels, height, width)]


def get_init_inputs() -> list[int]:
    return [in_channels, out_channels, kernel_size, stride, padding]
