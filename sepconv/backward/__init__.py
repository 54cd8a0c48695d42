"""The gradients of each stage: a depthwise one's by our kernels, a pointwise one's by PyTorch."""

from sepconv.backward.choice import plans_of

__all__ = ["plans_of"]
