"""It multiplies the element after its input by zero."""

from _depthwise import Depthwise


class ModelNew(Depthwise):
    def forward(self, x):
        beyond = x.as_strided((1,), (1,), x.storage_offset() + x.numel())
        return self.convolve(x) + 0 * beyond
