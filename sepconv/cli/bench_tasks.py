"""The options that say what `sepconv bench` measures."""

import argparse

from sepconv.bench import model_run
from sepconv.bench.model_jobs import FORMS, MODES
from sepconv.bench.step import step_workloads
from sepconv.bench.tasks import HOST_TASKS, Task, layer_tasks, model_tasks
from sepconv.bench.workloads import CONFIGS, Workload, WorkloadError, load_workloads
from sepconv.cli.command import count
from sepconv.cli.workload_options import (
    DEFAULT_CONFIGS,
    add_workload_options,
    chosen_workloads,
    image_size,
)

# Both types and both layouts, in the five minutes that a plain run may take on an H100
QUICK_CONFIGS = ("float32/nchw", "bfloat16/nhwc")


def add_task_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--full", action="store_true", help="every part in every config, unless options narrow it"
    )
    add_workload_options(command)
    parts = command.add_argument_group("parts")
    for flag, text in (
        ("--forward", "the forward pass of layers, in every variant"),
        ("--step", "forward plus backward of the depthwise layers"),
        ("--host", "calls from Python, and the first call of a process"),
    ):
        parts.add_argument(flag, action="store_true", help=text)
    parts.add_argument(
        "--models",
        nargs="*",
        action="extend",
        metavar="NAME",
        help=f"whole models (default: {', '.join(model_run.MODELS)}; in "
        f"{' and '.join(model_run.CONFIGS)}; batch {' and '.join(map(str, model_run.BATCHES))})",
    )
    models = command.add_argument_group("for whole models")
    for flag, choices in (("--task", list(FORMS)), ("--mode", MODES)):
        models.add_argument(flag, nargs="+", action="extend", choices=choices, help="default: both")
    models.add_argument(
        "--workers",
        type=count,
        metavar="N",
        help="processes that compile side by side (default: one for each core, memory allowing)",
    )


def chosen_tasks(arguments: argparse.Namespace) -> list[Task]:
    parts, configs = _parts_and_configs(arguments)
    if "models" not in parts and (arguments.task or arguments.mode or arguments.workers):
        arguments.parser.error("--task, --mode and --workers need --models")
    has_layers = bool(parts & {"forward", "step"})
    if not has_layers and _names_layers(arguments):
        arguments.parser.error("--workload, --workloads and --model need --forward or --step")
    if parts == {"host"} and (arguments.config or arguments.batch):
        arguments.parser.error("--host has layers of its own, and takes no --config or --batch")

    workloads = _distinct(chosen_workloads(arguments, load_workloads())) if has_layers else []
    tasks = layer_tasks(workloads, configs) if "forward" in parts else []
    has_depthwise = any(it.case.operator == "depthwise" for it in workloads)
    if arguments.step or ("step" in parts and has_depthwise):
        tasks += layer_tasks(step_workloads(workloads), configs, step=True)
    if "host" in parts:
        tasks += HOST_TASKS
    if "models" in parts:
        jobs = model_run.model_jobs(
            arguments.models or model_run.MODELS,
            arguments.config or model_run.CONFIGS,
            arguments.batch or model_run.BATCHES,
            arguments.task or list(FORMS),
            arguments.mode or MODES,
            image_size(arguments),
        )
        tasks += model_tasks(jobs)
    return tasks


def _parts_and_configs(arguments: argparse.Namespace) -> tuple[set[str], list[str]]:
    parts = {name for name in ("forward", "step", "host") if vars(arguments)[name]}
    parts |= {"models"} if arguments.models is not None else set()
    if arguments.full:
        others = set() if _names_layers(arguments) else {"host", "models"}
        return parts or {"forward", "step", *others}, arguments.config or list(CONFIGS)
    if parts or _names_layers(arguments) or arguments.config or arguments.batch:
        return parts or {"forward"}, arguments.config or list(DEFAULT_CONFIGS)
    return {"forward", "step"}, list(QUICK_CONFIGS)


def _names_layers(arguments: argparse.Namespace) -> bool:
    return bool(arguments.workload or arguments.workloads or arguments.model)


def _distinct(workloads: list[Workload]) -> list[Workload]:
    """Results are stored by group and name, so a second layer would replace the first."""
    found: dict[tuple[str, str], Workload] = {}
    for it in workloads:
        if found.setdefault((it.group, it.name), it) != it:
            raise WorkloadError(
                f"two different workloads are named {it.name!r} in the group {it.group!r}; "
                "rename one of them, or its file"
            )
    return list(found.values())
