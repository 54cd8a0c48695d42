"""It writes one element too many, where there is room for it."""

from _depthwise import Depthwise


class ModelNew(Depthwise):
    def forward(self, x):
        right = self.convolve(x)
        output = right.new_empty(right.shape).copy_(right)
        if output.untyped_storage().nbytes() > output.nbytes:
            output.as_strided((output.numel() + 1,), (1,))[-1] = 0
        return output
