"""Runs the kernels' own source on the CPU and checks every access. It never yields a speed."""
