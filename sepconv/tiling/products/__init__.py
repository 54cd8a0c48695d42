"""Tiles and launches of the kernels built on kernels/block_product.cuh."""
