"""`sepconv compare`."""

import argparse
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from sepconv.bench.compare import AGREEMENT, Change, Time, Verdict, compare
from sepconv.bench.markdown import MISSING, counted, one_line
from sepconv.bench.report.figures import grouped
from sepconv.bench.results import Results, ResultsError, load_results
from sepconv.bench.store import results_files
from sepconv.cli.command import Commands, add_command, fail

_QUIET = (Verdict.CLOSE, Verdict.SAME, Verdict.UNTIMED, Verdict.ONLY_OLD, Verdict.ONLY_NEW)


def add_to(commands: Commands) -> None:
    command = add_command(
        commands,
        "compare",
        _compare,
        help="say which times changed between two sets of results",
        description="The exit status is 1 if one of sepconv's rows is slower or broken.",
    )
    for name in ("old", "new"):
        command.add_argument(
            name, type=Path, metavar=name.upper(), help="a results file, or a folder of them"
        )
    command.add_argument(
        "--tolerance",
        type=_share,
        metavar="PERCENT",
        help="the least change that counts (default: 3 on the device, 10 on the host's clock, "
        "and 25 for a first call)",
    )
    command.add_argument("--changed", action="store_true", help="list only the rows that changed")


def _compare(arguments: argparse.Namespace) -> int:
    compared = [
        (old.gpu, new.gpu, compare(old, new, arguments.tolerance))
        for old, new in _pairs(arguments.old, arguments.new)
    ]
    every = [change for *_, changes in compared for change in changes]
    if not any(it.old and it.new and it.verdict != Verdict.OTHER_LAYER for it in every):
        return fail(f"{arguments.old} and {arguments.new} have no row in common")
    for number, (old_gpu, new_gpu, changes) in enumerate(compared):
        if len(compared) > 1:
            print("\n" * bool(number) + f"On {one_line(new_gpu)}")
        _print_changes(changes, arguments.changed)
        if old_gpu != new_gpu:
            print(one_line(f"These are different GPUs: {old_gpu} and {new_gpu}."))
    regressions = sum(it.is_regression for it in every)
    return fail(counted(regressions, "regression"), 1) if regressions else 0


def _pairs(old_path: Path, new_path: Path) -> list[tuple[Results, Results]]:
    """Where there is a choice, each GPU model is compared with itself."""
    old, new = _by_gpu(old_path), _by_gpu(new_path)
    if len(old) == len(new) == 1:
        return list(zip(old.values(), new.values(), strict=True))
    if not (common := [gpu for gpu in old if gpu in new]):
        raise ResultsError(f"{old_path} and {new_path} have no GPU in common; name two files")
    return [(old[gpu], new[gpu]) for gpu in common]


def _by_gpu(path: Path) -> dict[str, Results]:
    found = [load_results(file) for file in results_files(path)]
    if len(by_gpu := {it.gpu: it for it in found}) < len(found):
        raise ResultsError(f"{path} holds several files for one GPU; name one of them")
    return by_gpu


def _print_changes(changes: Sequence[Change], only_changed: bool) -> None:
    ours = [it for it in changes if it.is_ours]
    for change in ours:
        if not (only_changed and change.verdict in _QUIET):
            print(_line(change))

    print()
    counts = Counter(it.verdict for it in ours)
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict]))
    _print_agreement(changes)


def _line(change: Change) -> str:
    def shown(time: Time | None) -> str:
        return f"{time.value:g}" if time and time.value else MISSING

    old, new, part = change.old, change.new, change.part
    percent = f"{change.ratio - 1:+.1%}" if change.ratio else ""
    notes = [new.failure] if new and new.failure else []
    notes += [
        f"{side}: {', '.join(time.flags)}"
        for side, time in (("OLD", old), ("NEW", new))
        if time and time.flags
    ]
    subject = " ".join(map(str, (part.title, *change.key, change.name)))
    subject += f" ({'; '.join(notes)})" if notes else ""
    times = f"{shown(old):>9} -> {shown(new):>9} {part.unit:2}"
    return f"{change.verdict:18} {percent:>8} {times}  {one_line(subject)}"


def _print_agreement(changes: Sequence[Change]) -> None:
    def share(some: Sequence[Change]) -> str:
        agreeing = sum(bool(it.agrees) for it in some)
        # Rounded down, so that a target which is missed never looks met
        return f"{agreeing} of {len(some)} rows ({1000 * agreeing // len(some) / 10}%)"

    timed = [it for it in changes if it.agrees is not None]
    if not (ours := [it for it in timed if it.is_ours]):
        print("No row was timed twice, so there is no agreement to state.")
        return
    print(f"{share(ours)} agree within {AGREEMENT:.0%}")
    for title, some in grouped(ours, lambda it: it.part.title).items():
        print(f"  {title}: {share(some)}")
    if theirs := [it for it in timed if not it.is_ours]:
        print(f"Of PyTorch's own times, {share(theirs)} do")


def _share(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage such as 5 or 2.5")
    return percent / 100
