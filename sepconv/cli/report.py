"""`sepconv report`."""

import argparse
from pathlib import Path

from sepconv.bench.markdown import counted
from sepconv.bench.report import rebuild_reports
from sepconv.bench.store import merge_files, results_files
from sepconv.cli.command import Commands, add_command, fail


def add_to(commands: Commands) -> None:
    command = add_command(
        commands, "report", _report, help="rebuild the reports from the stored results"
    )
    add_reports_option(command)
    command.add_argument(
        "--merge",
        nargs="+",
        action="extend",
        default=[],
        type=Path,
        metavar="PATH",
        help="first take in other results files or folders, by GPU model; the later of two rows "
        "stays",
    )


def add_reports_option(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--reports",
        type=Path,
        default=Path("reports"),
        metavar="FOLDER",
        help="where results and reports are kept (default: reports)",
    )


def write_reports(folder: Path) -> None:
    written, spared = rebuild_reports(folder)
    for page in written:
        print(f"Wrote {page}")
    for page in spared:
        print(f"Left {page} as it is, since sepconv did not write it")
    if not written and not spared:
        print(f"There are no results in {folder} to make a report from.")


def _report(arguments: argparse.Namespace) -> int:
    sources = [file for path in arguments.merge for file in results_files(path)]
    for source, taken in merge_files(arguments.reports, sources):
        print(f"Took {counted(taken, 'row')} from {source}")
    if not arguments.reports.is_dir():
        return fail(f"{arguments.reports} is not a folder; give --reports the one with the results")
    write_reports(arguments.reports)
    return 0
