"""How an exported file builds its extension."""

import hashlib
import typing

import torch
from torch.utils.cpp_extension import load_inline


def build_conv_extension(cpp_source: str, cuda_source: str, planned_for: int) -> typing.Any:
    """Compiles for every GPU in sight, or else for the one that the tuned kernel is meant for."""
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    architectures = {10 * major + minor for major, minor in capabilities} or {planned_for}
    # Only the "a" target has Hopper's warpgroup products.
    targets = ["90a" if it == 90 else str(it) for it in sorted(architectures)]
    flags = [f"-gencode=arch=compute_{it},code=sm_{it}" for it in targets]
    # Two exports in one process must share neither a build folder nor a symbol.
    content = repr((cpp_source, cuda_source, flags, torch.__version__)).encode()
    return load_inline(
        name=f"conv2d_{hashlib.sha256(content).hexdigest()[:16]}",
        cpp_sources=cpp_source,
        cuda_sources=cuda_source,
        functions=[
            "depthwise_conv2d_cuda",
            "pointwise_conv2d_cuda",
            "separable_conv2d_cuda",
            "grouped_conv2d_cuda",
            "last_kernel",
        ],
        extra_cflags=["-O1", "-fvisibility=hidden"],
        extra_cuda_cflags=["-std=c++17", "-O2", "-Xcompiler=-fvisibility=hidden", *flags],
        no_implicit_headers=True,
    )
