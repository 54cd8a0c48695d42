"""It uses its input as scratch space."""

from _depthwise import Depthwise


class ModelNew(Depthwise):
    def forward(self, x):
        output = self.convolve(x)
        x[0, 0, 0, 0] = 0
        return output
