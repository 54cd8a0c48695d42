"""`sepconv export`."""

import argparse
import os
import stat
from pathlib import Path

import torch

from sepconv import runtime
from sepconv.cli.command import Commands, add_command, fail
from sepconv.export import export_problem
from sepconv.files import publish
from sepconv.plan import DeviceLimits
from sepconv.problem_file import load_problem


def add_to(commands: Commands) -> None:
    command = add_command(
        commands, "export", _export, help="write our kernels for a problem as a standalone ModelNew"
    )
    command.add_argument(
        "problem", type=Path, help="a file with Model, get_inputs and get_init_inputs"
    )
    command.add_argument("-o", "--output", type=Path, required=True, help="the file to write")
    command.add_argument(
        "--h100", action="store_true", help="plan for an H100, whatever GPU this machine has"
    )


def _export(arguments: argparse.Namespace) -> int:
    output: Path = arguments.output
    target = Path(os.path.realpath(output))  # a link stays one
    if not target.parent.is_dir():
        return fail(f"cannot write {output}: {target.parent} is not a folder")
    if target.exists() and not target.is_file():
        return fail(f"cannot write {output}: it is not a regular file")
    if target.is_symlink():
        return fail(f"cannot write {output}: it is a loop of links")
    # A rename would replace it whatever its permissions.
    if target.exists() and not os.access(target, os.W_OK):
        return fail(f"cannot write {output}: it is read-only")
    problem = load_problem(arguments.problem)
    if target.exists() and target.samefile(problem.path):
        return fail(f"{output} is the problem file; choose another output")

    text = export_problem(problem, DeviceLimits() if arguments.h100 else _local_gpu_or_h100())
    mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else 0o666 & ~_umask()
    try:
        publish(target, text.encode())
    except OSError as error:  # its message would name a draft
        return fail(f"cannot write {output}: {error.strerror}")
    target.chmod(mode)  # it was published as a private file
    print(f"wrote {output}")
    return 0


def _local_gpu_or_h100() -> DeviceLimits:
    if not torch.cuda.is_available():
        return DeviceLimits()
    backend = runtime.backend_for(torch.device("cuda", torch.cuda.current_device()), False)
    return DeviceLimits() if isinstance(backend, str) else backend.limits


def _umask() -> int:
    mask = os.umask(0o077)
    os.umask(mask)
    return mask
