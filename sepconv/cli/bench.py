"""`sepconv bench` and `sepconv report`."""

import argparse
from pathlib import Path

import torch

from sepconv.bench import model_run
from sepconv.bench.model_jobs import FORMS, MODES
from sepconv.bench.report import rebuild_reports
from sepconv.bench.run import run_on_emulator, run_on_gpu
from sepconv.bench.step import step_workloads
from sepconv.bench.workloads import (
    load_workloads,
)
from sepconv.cli.command import Commands, add_command, count, fail, status_of
from sepconv.cli.tune import table_of_this_gpu
from sepconv.cli.workload_options import (
    DEFAULT_CONFIGS,
    add_workload_options,
    chosen_workloads,
    image_size,
)


def add_to(commands: Commands) -> None:
    bench = add_command(
        commands,
        "bench",
        _bench,
        help="check and time every variant, and write the report",
        description="With no workloads named, it runs all of the built-in ones.",
    )
    report = add_command(
        commands, "report", _report, help="rebuild the reports from the stored results"
    )
    add_workload_options(bench)
    for command in (bench, report):
        command.add_argument(
            "--reports",
            type=Path,
            default=Path("reports"),
            metavar="FOLDER",
            help="where results and reports are kept (default: reports)",
        )
    _add_bench_options(bench)


def _bench(arguments: argparse.Namespace) -> int:
    if torch.cuda.is_available() and (table := table_of_this_gpu()).exists():
        print(f"auto follows the tuning table {table}")
    if arguments.models is not None:
        return _bench_models(arguments)
    if arguments.task or arguments.mode or arguments.workers or arguments.time_limit:
        arguments.parser.error("--task, --mode, --workers and --time-limit need --models")
    workloads = chosen_workloads(arguments, default=load_workloads())
    if arguments.step:
        workloads = step_workloads(workloads)
    configs = arguments.config or DEFAULT_CONFIGS
    if torch.cuda.is_available():
        wrong = run_on_gpu(workloads, configs, arguments.reports, arguments.step)
    else:
        wrong = run_on_emulator(workloads, configs, arguments.step)
    _report(arguments)
    if not torch.cuda.is_available():
        print("There is no GPU, so nothing was timed.")
    return status_of(wrong)


def _bench_models(arguments: argparse.Namespace) -> int:
    if arguments.workload or arguments.workloads or arguments.model:
        arguments.parser.error("--models takes no --workload, --workloads or --model")
    jobs = model_run.model_jobs(
        arguments.models or model_run.MODELS,
        arguments.config or model_run.CONFIGS,
        arguments.batch or model_run.BATCHES,
        arguments.task or list(FORMS),
        arguments.mode or MODES,
        image_size(arguments),
    )
    if not torch.cuda.is_available():
        return fail("--models times whole models on a CUDA GPU, and there is none")
    wrong, failed = model_run.run_models(
        jobs, arguments.reports, arguments.workers, arguments.time_limit
    )
    _report(arguments)
    return status_of(wrong) or (fail(f"{failed} measurements were not made") if failed else 0)


def _report(arguments: argparse.Namespace) -> int:
    reports = rebuild_reports(arguments.reports)
    for report in reports:
        print(f"Wrote {report} from the results in {report.with_suffix('.json')}")
    if not reports:
        print(f"There are no results in {arguments.reports} to make a report from.")
    return 0


def _add_bench_options(command: argparse.ArgumentParser) -> None:
    kinds = command.add_mutually_exclusive_group()
    kinds.add_argument(
        "--step", action="store_true", help="time forward plus backward of the depthwise workloads"
    )
    kinds.add_argument(
        "--models",
        nargs="*",
        action="extend",
        metavar="NAME",
        help=f"time whole models (default: {', '.join(model_run.MODELS)}; in "
        f"{' and '.join(model_run.CONFIGS)}; batch {' and '.join(map(str, model_run.BATCHES))})",
    )
    models = command.add_argument_group("with --models")
    for flag, choices in (("--task", list(FORMS)), ("--mode", MODES)):
        models.add_argument(flag, nargs="+", action="extend", choices=choices, help="default: both")
    models.add_argument(
        "--workers",
        type=count,
        metavar="N",
        help="processes that compile side by side (default: one for each core, memory allowing)",
    )
    models.add_argument(
        "--time-limit",
        type=count,
        metavar="SECONDS",
        help="then stop compiling, and time only what is ready",
    )
