"""Writes our kernels for one problem as a standalone file in KernelBench's form."""

from sepconv.export.document import export_problem

__all__ = ["export_problem"]
