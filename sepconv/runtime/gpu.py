"""Loads and launches kernels through the CUDA driver, in the context and stream PyTorch uses."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from cuda.bindings import driver

from sepconv.plan import DeviceLimits, Plan
from sepconv.runtime.backend import Launcher
from sepconv.runtime.gpu_context import Context, checked
from sepconv.runtime.gpu_functions import Functions
from sepconv.runtime.gpu_launch import launcher
from sepconv.runtime.source import instantiation


class Gpu:
    def __init__(self, index: int) -> None:
        self._context = Context(index)

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(checked(driver.cuDeviceGetAttribute(which, self._context.device))[0])

        major, minor = (attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        (padded_name,) = checked(driver.cuDeviceGetName(256, self._context.device))
        self.limits = DeviceLimits(
            architecture=10 * major + minor,
            multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
            block_shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            multiprocessor_shared_bytes=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
            block_threads=attribute("MAX_THREADS_PER_BLOCK"),
            grid_blocks=attribute("MAX_GRID_DIM_X"),
            name=padded_name.split(b"\0")[0].decode(),
        )
        self._functions = Functions(
            self._context, self.limits.architecture, self.limits.block_shared_bytes
        )

    def load(self, plan: Plan) -> Launcher:
        function = self._functions.get(instantiation(plan), plan.kernel.name)
        return launcher(plan, function, self._context)

    def prepare(self, plans: Sequence[Plan]) -> None:
        names = {instantiation(plan): plan.kernel.name for plan in plans}
        missing = [source for source in names if source not in self._functions]
        # No thread can start once Python is shutting down. Whatever fails here is built, or fails
        # again, when it is needed.
        with suppress(RuntimeError), ThreadPoolExecutor(len(missing) + 1) as pool:
            list(pool.map(self._functions.get, missing, map(names.get, missing)))
