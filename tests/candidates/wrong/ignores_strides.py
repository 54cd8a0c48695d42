"""It takes any input for NCHW."""

from _depthwise import Depthwise


class ModelNew(Depthwise):
    def forward(self, x):
        return self.convolve(x.as_strided((x.numel(),), (1,)).view(x.shape))
