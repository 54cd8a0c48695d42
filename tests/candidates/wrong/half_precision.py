"""It rounds float32 input to float16."""

from _depthwise import Depthwise


class ModelNew(Depthwise):
    def forward(self, x):
        return self.convolve(x.half().to(x.dtype))
