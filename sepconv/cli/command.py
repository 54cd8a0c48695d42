"""What every subcommand shares."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

from sepconv.arguments import MAX_AXIS

type Commands = argparse._SubParsersAction[argparse.ArgumentParser]


def add_command(
    commands: Commands, name: str, run: Callable[[argparse.Namespace], int], **texts: Any
) -> argparse.ArgumentParser:
    command = commands.add_parser(name, **texts)
    command.set_defaults(run=run, parser=command)
    return command


def fail(message: str, status: int = 2) -> int:
    print(f"sepconv: {message}", file=sys.stderr)
    return status


def status_of(wrong: int) -> int:
    return fail(f"{wrong} results were WRONG", 1) if wrong else 0


def count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= MAX_AXIS:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 1 to {MAX_AXIS}")
    return int(text)
