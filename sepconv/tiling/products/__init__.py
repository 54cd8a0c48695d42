"""Tiles and launches of the kernels built on kernels/product.cuh."""
