"""What a variant decides for a problem: which kernel to build and how to launch it."""

from dataclasses import dataclass

from sepconv.tensor_map import TensorMap

Constants = dict[str, int | bool | str]
_RESERVED_BY_DRIVER = 1024  # bytes of shared memory, for each block


@dataclass(frozen=True)
class DeviceLimits:
    """The defaults are an H100's."""

    architecture: int = 90
    multiprocessors: int = 132
    block_shared_bytes: int = 227 * 1024
    multiprocessor_shared_bytes: int = 228 * 1024
    block_threads: int = 1024
    grid_blocks: int = 2**31 - 1
    name: str = ""  # of the GPU model; a device with none has no tuning table
    plain_instructions: bool = False  # lets tests run other GPUs' kernels on a Hopper

    @property
    def has_tensor_cores(self) -> bool:
        """Whether it has the TF32, float16 and bfloat16 matrix instructions that we use."""
        return self.architecture >= 80

    @property
    def has_warpgroups(self) -> bool:
        """Whether it has wgmma and bulk copies."""
        return self.is_hopper and not self.plain_instructions

    @property
    def is_hopper(self) -> bool:
        """The tightest register bounds hold only here. For other GPUs the compiler would spill."""
        return self.architecture == 90

    def shared_bytes_for(self, blocks: int) -> int:
        """What each of this many blocks on one multiprocessor may use."""
        share = self.multiprocessor_shared_bytes // blocks - _RESERVED_BY_DRIVER
        return min(share, self.block_shared_bytes)

    def blocks_sharing(self, shared_bytes: int) -> int:
        """How many blocks of this size the shared memory of one multiprocessor holds."""
        return self.multiprocessor_shared_bytes // (shared_bytes + _RESERVED_BY_DRIVER)


@dataclass(frozen=True)
class Kernel:
    name: str  # as record() and profilers show it
    file: str
    template: str
    paths: tuple[str, ...] = ()  # its specialisations; the property tests must reach each one
    tuned: bool = False  # it must not spill registers on the benchmark's layers


@dataclass(frozen=True)
class Plan:
    kernel: Kernel
    constants: Constants  # the members of the kernel's Config; a string names a type or an enum
    blocks: int
    threads: int
    shared_bytes: int
    arguments: bytes  # everything that follows the pointers
    paths: frozenset[str] = frozenset()
    tile: str = ""  # names a candidate of its kernel, whatever the batch; tuning tables store it
    tensor_maps: tuple[TensorMap, ...] = ()  # the back end writes them among the arguments
    written: tuple[int, ...] = (6,)  # which of its pointers; the emulator holds it to that
    is_paired: bool = False  # each two neighbouring blocks make a cluster

    def exceeded_limit(self, limits: DeviceLimits) -> str | None:
        for what, needed, least, most in (
            ("blocks", self.blocks, 1, limits.grid_blocks),
            ("threads per block", self.threads, 1, limits.block_threads),
            ("bytes of shared memory", self.shared_bytes, 0, limits.block_shared_bytes),
        ):
            if not least <= needed <= most:
                return f"the launch needs {needed} {what}; the device's limit is {least} to {most}"
        return None


def paths_taken(**taken: bool) -> frozenset[str]:
    return frozenset(name for name, is_taken in taken.items() if is_taken)
