"""It never returns when there is a bias."""

import time

from _depthwise import Depthwise


class ModelNew(Depthwise):
    def forward(self, x):
        while self.conv.bias is not None:
            time.sleep(1)
        return self.convolve(x)
