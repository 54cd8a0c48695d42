"""Every call returns the same buffer."""

from _depthwise import Depthwise


class ModelNew(Depthwise):
    kept = ()

    def forward(self, x):
        output = self.convolve(x)
        self.kept = self.kept or (output,)
        return self.kept[0].copy_(output)
