"""A table has no entry for strides above 1."""

from _depthwise import Depthwise


class ModelNew(Depthwise):
    def forward(self, x):
        return {1: self.convolve}[self.conv.stride[0]](x)
