"""Tile rules and launches for the tuned kernels. They are pure functions of problem and device.

The batch size is never compiled in, though it may pick one of a few builds.
"""
