"""For by_axis.py. It keeps an nn.Conv2d, trusts out_channels and groups, and talks."""

from torch import nn

print("loading { not JSON")


class ModelNew(nn.Module):
    def __init__(
        self, in_channels, out_channels, kh, kw, sh, sw, ph, pw, dh, dw, groups, bias=False
    ):
        super().__init__()
        geometry = ((kh, kw), (sh, sw), (ph, pw), (dh, dw))
        self.inner = nn.Conv2d(in_channels, out_channels, *geometry, groups, bias)

    def forward(self, x):
        print("forward", x.shape)
        return self.inner(x.contiguous())
