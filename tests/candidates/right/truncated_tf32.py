"""For pointwise.py. It cuts both factors off to TF32, as a tensor core does with float32 bits."""

import torch
from torch import nn


def truncated(tensor):
    return (tensor.view(torch.int32) & ~0x1FFF).view(torch.float32)


class ModelNew(nn.Module):
    def __init__(self, in_channels, out_channels, bias=False):
        super().__init__()
        self.linear = nn.Linear(in_channels, out_channels, bias)

    def forward(self, x):
        if x.dtype != torch.float32:
            raise NotImplementedError("only float32")
        sums = torch.einsum("nchw,oc->nohw", truncated(x), truncated(self.linear.weight))
        return sums if self.linear.bias is None else sums + self.linear.bias[:, None, None]
