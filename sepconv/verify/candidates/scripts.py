"""The scripts that reproduce a failure. A user's text enters them only through repr()."""

from collections.abc import Sequence

from sepconv.verify.candidates import sanitizer
from sepconv.verify.candidates.serve import Setup
from sepconv.verify.candidates.trial import Trial


def trials_script(setup: Setup, trials: Sequence[Trial]) -> str:
    lines = []
    if any(trial.check == "sanitize" for trial in trials):
        settings = (f"{name}={value}" for name, value in sanitizer.ENVIRONMENT.items())
        command = [*settings, "compute-sanitizer", *sanitizer.OPTIONS[:4], "python THIS_FILE"]
        lines.append(f"# Run it as: {' '.join(command)}")
    arguments = [*(repr(str(it)) for it in setup), *(trial.as_python() for trial in trials)]
    lines += ["from sepconv.verify.candidates.checks import Trial, reproduce", "", "reproduce("]
    return "\n".join([*lines, *(f"    {argument}," for argument in arguments), ")", ""])


def command_script(setup: Setup, options: Sequence[str]) -> str:
    """For a failure that needs all the calls before it."""
    files = [str(setup.candidate), "--reference", str(setup.problem)]
    arguments = ["verify", *files, "--device", setup.device, *options]
    return (
        "from sepconv.cli import main\n\n"
        f'if __name__ == "__main__":\n    raise SystemExit(main({arguments!r}))\n'
    )
