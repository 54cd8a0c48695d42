"""For pointwise.py. It reads a value on the host, which a CUDA graph cannot capture."""

from torch import nn


class ModelNew(nn.Module):
    def __init__(self, in_channels, out_channels, bias=False):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 1, bias=bias)

    def forward(self, x):
        if x.isnan().any():
            raise ValueError("x holds a NaN")
        return self.conv(x)
