"""It takes every filter but the problem's."""

from _depthwise import Depthwise


class ModelNew(Depthwise):
    def filter_size(self, kernel_size):
        if kernel_size == 3:
            raise NotImplementedError("no 3x3 kernel yet")
        return kernel_size
