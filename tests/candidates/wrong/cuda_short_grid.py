"""The number of blocks is rounded down."""

from _cuda import model_with

ModelNew = model_with("short_grid", "(total + 255) / 256", "total < 256 ? 1 : total / 256")
