"""Tile rules and launches for the tuned kernels. They are pure functions of problem and device.

Nothing that is compiled in depends on the batch size.
"""
