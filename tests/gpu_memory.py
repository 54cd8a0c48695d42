"""Room on the GPU for tests with very large tensors."""

import pytest
import torch


def room_for(gigabytes):
    """The body of a fixture that skips its test unless so much memory is free."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")
    yield
    torch.cuda.empty_cache()
