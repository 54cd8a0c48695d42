"""Reads beyond the border take the nearest pixel, and not zero."""

import torch.nn.functional as F
from _depthwise import Depthwise


class ModelNew(Depthwise):
    def forward(self, x):
        return self.convolve(F.pad(x, self.conv.padding * 2, mode="replicate"), padding=0)
