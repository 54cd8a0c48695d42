"""The `sepconv` command. Each module here adds its subcommands with `add_to`."""

import argparse
import os
import select
import signal
import sys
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
        print(end="", flush=True)  # a broken pipe shows here, and not at exit
    except WorkloadError as error:
        arguments.parser.error(str(error))
    except TableError as error:
        return fail(f"{error}; move it away or delete it")
    except (ResultsError, ProblemFileError, BuildError, OSError) as error:
        if isinstance(error, BrokenPipeError) and _has_no_reader(descriptor := sys.stdout.fileno()):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)  # Python flushes again at exit
            return 128 + signal.SIGPIPE
        return fail(str(error))
    return status


def _has_no_reader(descriptor: int) -> bool:
    """As after `| head`. Any other pipe that breaks, such as a worker's, is an error."""
    watcher = select.poll()
    watcher.register(descriptor, select.POLLERR)
    return bool(watcher.poll(0))


def command_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sepconv")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (bench, report, compare, verify, export, tune, info):
        module.add_to(commands)
    return parser
