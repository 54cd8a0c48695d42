"""The `sepconv` command. Each module here adds its subcommands with `add_to`."""

import argparse
from collections.abc import Sequence

from sepconv.bench.results import ResultsError
from sepconv.bench.workloads import WorkloadError
from sepconv.cli import bench, compare, export, info, report, tune, verify
from sepconv.cli.command import fail
from sepconv.errors import BuildError, ProblemFileError
from sepconv.tuning.table import TableError


def main(argv: Sequence[str] | None = None) -> int:
    """0 if all went well, 1 for a wrong result or a regression, 2 if the command failed."""
    arguments = command_parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except WorkloadError as error:
        arguments.parser.error(str(error))
    except TableError as error:
        return fail(f"{error}; move it away or delete it")
    except (ResultsError, ProblemFileError, BuildError, OSError) as error:
        return fail(str(error))
    return status


def command_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sepconv")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (bench, report, compare, verify, export, tune, info):
        module.add_to(commands)
    return parser
