"""The `sepconv` command."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from sepconv.arguments import MAX_AXIS
from sepconv.bench import model_run
from sepconv.bench.model_jobs import FORMS, MODES
from sepconv.bench.model_layers import model_workloads
from sepconv.bench.report import rebuild_reports
from sepconv.bench.results import ResultsError
from sepconv.bench.run import run_on_emulator, run_on_gpu
from sepconv.bench.step import step_workloads
from sepconv.bench.workload_file import read_workload_file
from sepconv.bench.workloads import (
    CONFIGS,
    Workload,
    WorkloadError,
    load_workloads,
    select_workloads,
)
from sepconv.errors import BuildError
from sepconv.request import Pair
from sepconv.tuning.run import CONTESTANTS, Settings, tune
from sepconv.tuning.table import TableError, read_table, table_folder, table_path
from sepconv.verify.check import backend_of

MODEL_BATCH = 64
DEFAULT_CONFIGS = ("float32/nchw",)


def main(argv: Sequence[str] | None = None) -> int:
    """0 if all went well, 1 if a result was wrong, 2 if the command could not be carried out."""
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except WorkloadError as error:
        arguments.parser.error(str(error))
    except TableError as error:
        return _fail(f"{error}; move it away or delete it")
    except (ResultsError, BuildError, OSError) as error:
        return _fail(str(error))
    return status


def _fail(message: str, status: int = 2) -> int:
    print(f"sepconv: {message}", file=sys.stderr)
    return status


def _bench(arguments: argparse.Namespace) -> int:
    if torch.cuda.is_available() and (table := _table_of_this_gpu()).exists():
        print(f"auto follows the tuning table {table}")
    if arguments.models is not None:
        return _bench_models(arguments)
    if arguments.task or arguments.mode or arguments.workers or arguments.time_limit:
        arguments.parser.error("--task, --mode, --workers and --time-limit need --models")
    workloads = _workloads(arguments, default=load_workloads())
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
    return _status(wrong)


def _bench_models(arguments: argparse.Namespace) -> int:
    if arguments.workload or arguments.workloads or arguments.model:
        arguments.parser.error("--models takes no --workload, --workloads or --model")
    jobs = model_run.model_jobs(
        arguments.models or model_run.MODELS,
        arguments.config or model_run.CONFIGS,
        arguments.batch or model_run.BATCHES,
        arguments.task or list(FORMS),
        arguments.mode or MODES,
        _size(arguments),
    )
    if not torch.cuda.is_available():
        return _fail("--models times whole models on a CUDA GPU, and there is none")
    wrong, failed = model_run.run_models(
        jobs, arguments.reports, arguments.workers, arguments.time_limit
    )
    _report(arguments)
    return _status(wrong) or (_fail(f"{failed} measurements were not made") if failed else 0)


def _status(wrong: int) -> int:
    return _fail(f"{wrong} results were WRONG", 1) if wrong else 0


def _report(arguments: argparse.Namespace) -> int:
    reports = rebuild_reports(arguments.reports)
    for report in reports:
        print(f"Wrote {report} from the results in {report.with_suffix('.json')}")
    if not reports:
        print(f"There are no results in {arguments.reports} to make a report from.")
    return 0


def _tune(arguments: argparse.Namespace) -> int:
    if arguments.list or arguments.clear:
        if arguments.workload or arguments.model or arguments.workloads or arguments.dry_run:
            arguments.parser.error("--list and --clear take no workloads and no --dry-run")
        return _list_or_clear(arguments.clear)
    workloads = _workloads(arguments, default=[])
    if not torch.cuda.is_available():
        return _fail("tune times kernels on a CUDA GPU, and there is none; nothing was stored")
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
        return _status(wrong)
    return _fail(f"{skipped} layers did not fit in memory; try a smaller --batch") if skipped else 0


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
            status = _fail(f"{error}{', so it was left in place' * clear}")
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


def _workloads(arguments: argparse.Namespace, default: list[Workload]) -> list[Workload]:
    size, batches = _size(arguments), arguments.batch
    listed = select_workloads(arguments.workload)
    listed += [it for path in arguments.workloads for it in read_workload_file(path)]
    if not listed and not arguments.model:
        listed = default
    if batches:
        # A new name keeps the result apart from that of the workload's own batch size.
        listed = [
            replace(it.with_batch(n), name=f"{it.name}_b{n}") for it in listed for n in batches
        ]
    for name in arguments.model:
        for batch in batches or [MODEL_BATCH]:
            listed += model_workloads(name, batch, size)
    return listed


def _size(arguments: argparse.Namespace) -> Pair | None:
    size, has_model = arguments.size, arguments.model or vars(arguments).get("models") is not None
    if size and (len(size) > 2 or not has_model):
        raise WorkloadError("--size takes a side, or a height and a width, and needs --model")
    return (size[0], size[-1]) if size else None


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= MAX_AXIS:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 1 to {MAX_AXIS}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sepconv")
    commands = parser.add_subparsers(dest="command", required=True)
    bench = commands.add_parser(
        "bench",
        help="check and time every variant, and write the report",
        description="With no workloads named, it runs all of the built-in ones.",
    )
    report = commands.add_parser("report", help="rebuild the reports from the stored results")
    tune = commands.add_parser("tune", help="time your layers, and store the best plans for auto")
    for command, run in ((bench, _bench), (report, _report), (tune, _tune)):
        command.set_defaults(run=run, parser=command)
    for command in (bench, tune):
        _add_workload_options(command)
    for command in (bench, report):
        command.add_argument(
            "--reports",
            type=Path,
            default=Path("reports"),
            metavar="FOLDER",
            help="where results and reports are kept (default: reports)",
        )
    _add_bench_options(bench)
    _add_tune_options(tune)
    return parser


def _add_workload_options(command: argparse.ArgumentParser) -> None:
    for flag, kind, metavar, text in (
        ("--workload", str, "NAME", "built-in names, groups or patterns such as 'mobilenet*'"),
        ("--workloads", Path, "FILE", "TOML files of [[workload]] entries"),
        ("--model", str, "NAME", "timm or torchvision models; no weights are downloaded"),
        (
            "--batch",
            _count,
            "N",
            f"batch sizes (default: a workload's own; a model, {MODEL_BATCH})",
        ),
    ):
        command.add_argument(
            flag, nargs="+", action="extend", default=[], type=kind, metavar=metavar, help=text
        )
    command.add_argument(
        "--size",
        nargs="+",
        type=_count,
        metavar="PIXELS",
        help="a model's image: one side, or height and width (default: the model's own, or 224)",
    )
    command.add_argument(
        "--config",
        nargs="+",
        action="extend",
        choices=CONFIGS,
        metavar="TYPE/LAYOUT",
        help=f"any of {', '.join(CONFIGS)} (default: the first)",
    )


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
        type=_count,
        metavar="N",
        help="processes that compile side by side (default: one for each core, memory allowing)",
    )
    models.add_argument(
        "--time-limit",
        type=_count,
        metavar="SECONDS",
        help="then stop compiling, and time only what is ready",
    )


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
