"""For column.py. Stride and padding apply only to the height."""

from _depthwise import Depthwise


class ModelNew(Depthwise):
    def filter_size(self, kernel_size):
        return kernel_size, 1

    def forward(self, x):
        return self.convolve(x, stride=(self.conv.stride[0], 1), padding=(self.conv.padding[0], 0))
