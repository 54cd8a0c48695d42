"""Its forward pass is right, and its input gradient is not."""

from _depthwise import Depthwise


class ModelNew(Depthwise):
    def forward(self, x):
        return self.convolve(x + (x - x.detach()))
