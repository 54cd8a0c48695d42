"""Tiles and launches of the backward kernels."""
