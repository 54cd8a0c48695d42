"""The `sepconv` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from sepconv.bench.report import rebuild_reports
from sepconv.bench.results import ResultsError
from sepconv.bench.run import run_on_emulator, run_on_gpu
from sepconv.bench.workloads import CONFIGS, select_workloads
from sepconv.errors import BuildError


def main(argv: Sequence[str] | None = None) -> int:
    """0 if all went well, 1 if a result was wrong, 2 if the command could not be carried out."""
    parser = _parser()
    arguments = parser.parse_args(argv)
    wrong = 0
    try:
        if arguments.command == "bench":
            try:
                workloads = select_workloads(arguments.workload)
            except ValueError as error:
                parser.error(str(error))
            if torch.cuda.is_available():
                wrong = run_on_gpu(workloads, arguments.config, arguments.reports)
            else:
                wrong = run_on_emulator(workloads, arguments.config)
        reports = rebuild_reports(arguments.reports)
    except (ResultsError, BuildError, OSError) as error:
        print(f"sepconv: {error}", file=sys.stderr)
        return 2

    for report in reports:
        print(f"Wrote {report} from the results in {report.with_suffix('.json')}")
    if not reports:
        print(f"There are no results in {arguments.reports} to make a report from.")
    if arguments.command == "bench" and not torch.cuda.is_available():
        print("There is no GPU, so nothing was timed.")
    if wrong:
        print(f"sepconv: {wrong} results were WRONG", file=sys.stderr)
    return 1 if wrong else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sepconv")
    commands = parser.add_subparsers(dest="command", required=True)
    bench = commands.add_parser("bench", help="check and time every variant, and write the report")
    bench.add_argument(
        "--workload",
        nargs="+",
        default=["*"],
        metavar="NAME",
        help="names, groups or patterns such as 'mobilenet*' (default: all)",
    )
    bench.add_argument(
        "--config",
        nargs="+",
        default=["float32/nchw"],
        choices=CONFIGS,
        metavar="TYPE/LAYOUT",
        help=f"any of {', '.join(CONFIGS)} (default: the first)",
    )
    report = commands.add_parser("report", help="rebuild the reports from the stored results")
    for command in (bench, report):
        command.add_argument(
            "--reports",
            type=Path,
            default=Path("reports"),
            metavar="FOLDER",
            help="where results and reports are kept (default: reports)",
        )
    return parser
