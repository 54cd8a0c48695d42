"""The output has another type than the input."""

from _depthwise import Depthwise


class ModelNew(Depthwise):
    def forward(self, x):
        return self.convolve(x).double()
