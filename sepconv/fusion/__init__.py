"""Rewrites a model's captured graphs so that whole chains of layers become our calls."""

from sepconv.fusion.compilers import backend
from sepconv.fusion.model import FusedModel, fuse

__all__ = ["FusedModel", "backend", "fuse"]
