"""It follows a null pointer when there is padding."""

import ctypes

from _depthwise import Depthwise


class ModelNew(Depthwise):
    def forward(self, x):
        if self.conv.padding != (0, 0):
            ctypes.string_at(0)
        return self.convolve(x)
