"""`sepconv bench`."""

import argparse
import signal
from collections.abc import Sequence
from pathlib import Path

from sepconv.bench.emulated import check_on_emulator
from sepconv.bench.gpu import open_gpu
from sepconv.bench.markdown import counted
from sepconv.bench.results import ResultsError
from sepconv.bench.run import Outcome, Settings, run_tasks
from sepconv.bench.tasks import LayerTask, Task
from sepconv.bench.team import Team, TeamError, joining
from sepconv.cli.bench_tasks import QUICK_CONFIGS, add_task_options, chosen_tasks
from sepconv.cli.command import Commands, add_command, count, fail, status_of
from sepconv.cli.report import add_reports_option, write_reports

_RESUME = "the same command resumes the run"


def add_to(commands: Commands) -> None:
    command = add_command(
        commands,
        "bench",
        _bench,
        help="check and time every variant, and write the report",
        description="On its own it times the forward pass and the training step of the built-in "
        f"layers, in {' and '.join(QUICK_CONFIGS)}. Once layers or configs are named, it times "
        "only their forward pass, unless parts are named too.",
    )
    add_task_options(command)
    add_reports_option(command)
    command.add_argument(
        "--time-limit",
        type=count,
        metavar="SECONDS",
        help=f"then start nothing new; {_RESUME}",
    )
    command.add_argument(
        "--restart", action="store_true", help="do not resume an interrupted run, but start again"
    )
    command.add_argument("--commit", help="the commit to record, for a copy that git does not know")


def _bench(arguments: argparse.Namespace) -> int:
    try:
        with joining() as team:
            tasks = chosen_tasks(arguments)
            gpu = open_gpu()
            team.require_a_gpu_each(gpu.uuid if gpu else None)
            if gpu is None:
                return _check_only(tasks, team, arguments)
            settings = Settings(
                arguments.reports,
                arguments.restart,
                arguments.time_limit,
                arguments.workers,
                arguments.commit,
            )
            try:
                outcome = run_tasks(tasks, gpu, team, settings)
            except KeyboardInterrupt:
                message = f"interrupted; what was measured is saved, and {_RESUME}"
                return fail(message, 128 + signal.SIGINT)
    except TeamError as error:
        return fail(str(error))
    # When any process fails, torchrun ends the others, so only the leader gives the status.
    if not team.leads:
        return 0
    status = _try_reports(arguments.reports)
    return _conclude(outcome) or status


def _check_only(tasks: Sequence[Task], team: Team, arguments: argparse.Namespace) -> int:
    if arguments.host or arguments.models is not None:
        return fail("--host and --models take times on a CUDA GPU, and there is none")
    layers = team.share([it for it in tasks if isinstance(it, LayerTask)], "emulator")
    wrong = sum(team.gather(check_on_emulator(layers)))
    if not team.leads:
        return 0
    status = _try_reports(arguments.reports)
    print("There is no GPU, so nothing was timed.")
    return status_of(wrong) or status


def _try_reports(folder: Path) -> int:
    """A report that cannot be written must not hide what the run found."""
    try:
        write_reports(folder)
    except (ResultsError, OSError) as error:
        return fail(str(error))
    return 0


def _conclude(outcome: Outcome) -> int:
    if outcome.too_large:
        print(f"Too large for the GPU, wholly or in part: {counted(outcome.too_large, 'row')}")
    if outcome.flagged:
        rows = counted(outcome.flagged, "row")
        print(f"Timed on a throttled or shared GPU, or an unsteady host: {rows}")
    status = 0
    if outcome.failed:
        status = fail(f"{counted(outcome.failed, 'measurement')} failed")
    if outcome.postponed:
        status = fail(f"the time limit left {counted(outcome.postponed, 'task')}; {_RESUME}")
    return status_of(outcome.wrong) or status
