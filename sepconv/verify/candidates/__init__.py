"""Checks anyone's `ModelNew` against a problem's `Model`.

`verification` decides what to try, in the user's process. `checks` tries it, in a child process
that `worker` starts and `serve` runs.
"""
