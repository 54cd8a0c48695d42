"""Each session installs what it needs. With `nox --no-venv` it uses the current environment."""

from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_existing_virtualenvs = True

PYTEST = ("python", "-m", "pytest", "--numprocesses=auto", "--maxprocesses=12")


def install(session: nox.Session, extras: str) -> None:
    if session.venv_backend != "none":
        session.install("--editable", f".[{extras}]")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests, on the GPU or else on the emulator. `-- --deep` draws many more cases."""
    install(session, "test")
    session.run(*PYTEST, *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Check and time every variant, and write the report. `-- --help` lists the options."""
    install(session, "bench")
    session.run("python", "-m", "sepconv", "bench", *session.posargs)


@nox.session
@nox.parametrize("tool", ["memcheck", "racecheck"], ids=["memcheck", "racecheck"])
def sanitize(session: nox.Session, tool: str) -> None:
    """Run every kernel path under compute-sanitizer. Needs a GPU and the CUDA toolkit."""
    install(session, "test")
    session.run(
        *("compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--target-processes=all"),
        # cuda-bindings probes the driver for newer entry points, and each miss would be an error.
        "--report-api-errors=no",
        "--show-backtrace=device",
        # Without a gap, an overrun lands unseen in the next allocation.
        *(["--padding=4096"] if tool == "memcheck" else []),
        "--kernel-name=regex=_(depthwise|pointwise|separable|gradient)",
        *(*PYTEST, "property_tests", "-k", "every_kernel", "--no-guards"),
        *session.posargs,
        env={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        external=True,
    )


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff, mypy and clang-format."""
    install(session, "test,lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    sources = [
        str(path)
        for folder in ("kernels", "sepconv", "tests")
        for path in sorted(Path(folder).rglob("*"))
        if path.suffix in (".cu", ".cuh", ".cpp", ".h")
    ]
    session.run("clang-format", "--dry-run", "--Werror", *sources)
