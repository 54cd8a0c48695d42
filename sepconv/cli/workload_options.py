"""The options that say which layers `bench` and `tune` work on."""

import argparse
from dataclasses import replace
from pathlib import Path

from sepconv.bench.model_layers import model_workloads
from sepconv.bench.workload_file import read_workload_file
from sepconv.bench.workloads import (
    CONFIGS,
    Workload,
    WorkloadError,
    select_workloads,
)
from sepconv.cli.command import count
from sepconv.request import Pair

MODEL_BATCH = 64
DEFAULT_CONFIGS = ("float32/nchw",)


def add_workload_options(command: argparse.ArgumentParser) -> None:
    for flag, kind, metavar, text in (
        ("--workload", str, "NAME", "built-in names, groups or patterns such as 'mobilenet*'"),
        ("--workloads", Path, "FILE", "TOML files of [[workload]] entries"),
        ("--model", str, "NAME", "timm or torchvision models; no weights are downloaded"),
        (
            "--batch",
            count,
            "N",
            f"batch sizes (default: a workload's own; a model, {MODEL_BATCH})",
        ),
    ):
        command.add_argument(
            flag, nargs="+", action="extend", default=[], type=kind, metavar=metavar, help=text
        )
    command.add_argument(
        "--size",
        nargs="+",
        type=count,
        metavar="PIXELS",
        help="a model's image: one side, or height and width (default: the model's own, or 224)",
    )
    command.add_argument(
        "--config",
        nargs="+",
        action="extend",
        choices=CONFIGS,
        metavar="TYPE/LAYOUT",
        help=f"any of {', '.join(CONFIGS)} (default for named layers: the first)",
    )


def chosen_workloads(arguments: argparse.Namespace, default: list[Workload]) -> list[Workload]:
    size, batches = image_size(arguments), arguments.batch
    listed = select_workloads(arguments.workload)
    listed += [it for path in arguments.workloads for it in read_workload_file(path)]
    if not listed and not arguments.model:
        listed = default
    if batches:
        # A new name keeps the result apart from that of the workload's own batch size.
        listed = [
            replace(it.with_batch(n), name=f"{it.name}_b{n}") for it in listed for n in batches
        ]
    for name in arguments.model:
        for batch in batches or [MODEL_BATCH]:
            listed += model_workloads(name, batch, size)
    return listed


def image_size(arguments: argparse.Namespace) -> Pair | None:
    size, has_model = arguments.size, arguments.model or vars(arguments).get("models") is not None
    if size and (len(size) > 2 or not has_model):
        raise WorkloadError("--size takes a side, or a height and a width, and needs --model")
    return (size[0], size[-1]) if size else None
