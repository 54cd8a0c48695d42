"""`sepconv tune`."""

import argparse
from pathlib import Path

import torch

from sepconv.bench.workloads import WorkloadError
from sepconv.cli.command import Commands, add_command, fail, status_of
from sepconv.cli.workload_options import DEFAULT_CONFIGS, add_workload_options, chosen_workloads
from sepconv.tuning.run import CONTESTANTS, Settings, tune
from sepconv.tuning.table import TableError, read_table, table_folder, table_path
from sepconv.verify.check import backend_of


def add_to(commands: Commands) -> None:
    command = add_command(
        commands, "tune", _tune, help="time your layers, and store the best plans for auto"
    )
    add_workload_options(command)
    _add_tune_options(command)


def _tune(arguments: argparse.Namespace) -> int:
    if arguments.list or arguments.clear:
        if arguments.workload or arguments.model or arguments.workloads or arguments.dry_run:
            arguments.parser.error("--list and --clear take no workloads and no --dry-run")
        return _list_or_clear(arguments.clear)
    workloads = chosen_workloads(arguments, default=[])
    if not torch.cuda.is_available():
        return fail("tune times kernels on a CUDA GPU, and there is none; nothing was stored")
    if not workloads:
        raise WorkloadError("say what to tune with --model, --workloads or --workload")

    settings = Settings(
        arguments.variant or CONTESTANTS,
        arguments.tf32,
        arguments.check_all,
        arguments.dry_run,
        arguments.log,
    )
    wrong, skipped = tune(
        workloads, arguments.config or DEFAULT_CONFIGS, settings, torch.device("cuda")
    )
    print("Nothing was stored." if settings.dry_run else f"The table is {_table_of_this_gpu()}")
    if wrong:
        return status_of(wrong)
    return fail(f"{skipped} layers did not fit in memory; try a smaller --batch") if skipped else 0


def _table_of_this_gpu() -> Path:
    return table_path(backend_of(torch.device("cuda")).limits.name)


def _list_or_clear(clear: bool) -> int:
    paths, status = sorted(table_folder().glob("*.json")), 0
    if not paths:
        print(f"There is no tuning table in {table_folder()}")
    for path in paths:
        try:
            entries = read_table(path)
        except TableError as error:  # it may be a later release's table, or somebody's own file
            status = fail(f"{error}{', so it was left in place' * clear}")
            continue
        if clear:
            path.unlink()
            print(f"Removed {path}")
            continue
        print(path)
        for it in entries:
            choice = f"{it.kernel or it.variant}{f' ({it.tile})' if it.tile else ''}"
            print(f"  {it.layer}, batch {it.batch}: {choice}, {it.us} us (rules {it.rules_us} us)")
    return status


def _add_tune_options(command: argparse.ArgumentParser) -> None:
    tables = command.add_mutually_exclusive_group()
    tables.add_argument("--list", action="store_true", help="show the stored tables")
    tables.add_argument("--clear", action="store_true", help="remove the tables of every GPU")
    command.add_argument(
        "--no-tf32", dest="tf32", action="store_false", help="tune for a program with TF32 off"
    )
    command.add_argument(
        "--variant",
        nargs="+",
        action="extend",
        choices=CONTESTANTS,
        metavar="NAME",
        help=f"time only these beside the rules' choice: any of {', '.join(CONTESTANTS)}",
    )
    command.add_argument("--log", type=Path, metavar="FILE", help="append all times as JSON lines")
    command.add_argument("--dry-run", action="store_true", help="leave the table as it is")
    command.add_argument(
        "--check-all", action="store_true", help="check every plan's result, not just a winner's"
    )
