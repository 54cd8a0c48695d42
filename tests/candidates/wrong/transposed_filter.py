"""The filter's rows and columns are swapped."""

from _depthwise import Depthwise


class ModelNew(Depthwise):
    def forward(self, x):
        return self.convolve(x, weight=self.conv.weight.mT)
