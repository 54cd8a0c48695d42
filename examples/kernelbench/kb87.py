"""A pointwise layer, with the sizes of KernelBench's problem 87. Its output has 2^31 elements."""

import torch
from torch import nn

batch_size = 16
in_channels = 64
height = 1024
width = 1024
out_channels = 128


class Model(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, bias: bool = False) -> None:
        super().__init__()
        self.pointwise = nn.Conv2d(in_channels, out_channels, 1, bias=bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.pointwise(x)


def get_inputs() -> list[torch.Tensor]:
    return [torch.rand(batch_size, in_channels, height, width)]


def get_init_inputs() -> list[int]:
    return [in_channels, out_channels]
