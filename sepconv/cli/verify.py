"""`sepconv verify`."""

import argparse
import json
import math
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sepconv.cli.command import Commands, add_command, count, fail
from sepconv.variants import VARIANTS
from sepconv.verify.candidates.devices import chosen_device
from sepconv.verify.candidates.trial import CannotVerify
from sepconv.verify.document import Part, as_markdown, as_text

_MAX_SEED = 2**32 - 1
_CANDIDATE_OPTIONS = ("reference", "sanitize", "bench", "script", "timeout", "build_timeout")


def add_to(commands: Commands) -> None:
    command = add_command(
        commands,
        "verify",
        _verify,
        help="check the installed variants, or anyone's ModelNew",
        description="With no candidate, it checks the installed variants. The exit status is 0 "
        "for a pass, 1 for a failure, and 2 if the check could not be made. A candidate runs with "
        "all your rights: its child process isolates faults and is no sandbox.",
    )
    add = command.add_argument
    add("candidate", nargs="?", type=Path, metavar="CANDIDATE.py", help="a file with ModelNew")
    add("--format", choices=("text", "markdown", "json"), default="text", help="default: text")
    add("--seed", type=_seed, default=0, metavar="N", help="decides the cases (default: 0)")
    add("--cases", type=count, metavar="N", help="for a candidate, or for each cell of the table")
    add("--device", choices=("cuda", "cpu"), help="default: the GPU if there is one")
    add(
        "--variant",
        nargs="+",
        action="extend",
        choices=(*VARIANTS, "auto"),
        help="with no candidate: check only these",
    )
    add = command.add_argument_group("with a candidate").add_argument
    add("--reference", type=Path, metavar="PROBLEM.py", help="a file with Model and its inputs")
    add("--sanitize", action="store_true", help="also run it under compute-sanitizer")
    add("--bench", action="store_true", help="time it beside PyTorch, sepconv and the floor")
    add("--script", type=Path, metavar="FILE", help="write the first failure's script here")
    add(
        "--timeout",
        type=_seconds,
        metavar="SECONDS",
        help="for its import and for each call, without builds (default: 40)",
    )
    add("--build-timeout", type=_seconds, metavar="SECONDS", help="for each build (default: 600)")


def _verify(arguments: argparse.Namespace) -> int:
    # So that `timeout` and job schedulers, like Ctrl-C, leave no process or folder behind
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _candidate(arguments) if arguments.candidate else _installed(arguments)
    except CannotVerify as error:
        return fail(str(error))
    except KeyboardInterrupt:
        return fail("interrupted", 128 + signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _installed(arguments: argparse.Namespace) -> int:
    for name in _CANDIDATE_OPTIONS:
        if getattr(arguments, name):
            arguments.parser.error(f"--{name.replace('_', '-')} needs a CANDIDATE.py")
    # It imports Hypothesis, which other commands should not wait for.
    from sepconv.verify.installed import CHECKED, check_installed

    variants = list(dict.fromkeys(arguments.variant or CHECKED))
    table = check_installed(
        chosen_device(arguments.device), variants, arguments.cases, arguments.seed
    )
    _print(arguments.format, table.as_data(), table.as_parts())
    return 0 if table.passed else 1


def _candidate(arguments: argparse.Namespace) -> int:
    if arguments.reference is None:
        arguments.parser.error("a candidate needs --reference PROBLEM.py")
    if arguments.variant:
        arguments.parser.error("--variant takes no candidate")
    script: Path | None = arguments.script
    if script and (script.is_dir() or not script.parent.is_dir()):
        arguments.parser.error(f"--script needs a file in a folder that exists, not {script}")
    if script and script.resolve() in (
        arguments.candidate.resolve(),
        arguments.reference.resolve(),
    ):
        arguments.parser.error(f"--script would overwrite {script}")
    from sepconv.verify.candidates.render import as_data, as_parts
    from sepconv.verify.candidates.verification import Settings, verify_candidate
    from sepconv.verify.candidates.worker import Limits

    usual = Limits()
    limits = Limits(arguments.timeout or usual.step, arguments.build_timeout or usual.build)
    settings = Settings(
        arguments.device,
        arguments.seed,
        arguments.cases,
        limits,
        arguments.sanitize,
        arguments.bench,
    )
    report = verify_candidate(arguments.candidate, arguments.reference, settings)
    _print(arguments.format, as_data(report), as_parts(report))
    if script and report.failures:
        script.write_text(report.failures[0].script, encoding="utf-8")
    return 0 if report.passed else 1


def _print(format: str, data: dict[str, Any], parts: Iterable[Part]) -> None:
    if format == "json":
        print(json.dumps(data, indent=2))
    else:
        text = as_text(parts) if format == "text" else as_markdown(parts)
        encoding = sys.stdout.encoding or "utf-8"  # it may lack a letter of a path or a message
        print(text.encode(encoding, "backslashreplace").decode(encoding))


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) > _MAX_SEED:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 0 to {_MAX_SEED}")
    return int(text)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
