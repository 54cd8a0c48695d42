"""Workloads from a user's TOML file. docs/tuning.md describes its fields."""

import json
import tomllib
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, get_args

from sepconv.activations import ACTIVATIONS
from sepconv.arguments import MAX_AXIS
from sepconv.bench.workloads import Workload, WorkloadError
from sepconv.padding import read_padding
from sepconv.problem import Operator
from sepconv.request import Options, Pair, per_axis
from sepconv.verify.cases import Case

_ALL = get_args(Operator)
_FILTERS, _PRODUCTS = ("depthwise", "separable"), ("pointwise", "separable")


class _Field(NamedTuple):
    accepts: Callable[[Any], bool]
    wanted: str
    operators: tuple[str, ...] = _ALL
    required: bool = False


def _is_count(value: Any, least: int = 1) -> bool:
    return type(value) is int and least <= value <= MAX_AXIS


def _are_counts(value: Any, length: int, least: int = 1) -> bool:
    return type(value) is list and len(value) == length and all(_is_count(n, least) for n in value)


def _is_pair(value: Any, least: int = 1) -> bool:
    return _is_count(value, least) or _are_counts(value, 2, least)


def _is_sides(value: Any) -> bool:
    return type(value) is list and len(value) == 2 and all(_are_counts(it, 2, 0) for it in value)


def _is_too_large(value: Any) -> bool:
    if type(value) is list:
        return any(map(_is_too_large, value))
    return type(value) is int and value > MAX_AXIS


def _is_line(value: Any) -> bool:
    """Names are printed, so they may hold no control characters."""
    return type(value) is str and all(unicodedata.category(letter) != "Cc" for letter in value)


_COUNT = _is_count, "a positive integer"
_PAIR = _is_pair, "a positive integer or [height, width]"
_SWITCH = lambda value: type(value) is bool, "true or false"
_ACTIVATION = lambda value: value in [*ACTIVATIONS], f"one of {', '.join(ACTIVATIONS)}"
_FIELDS = {
    "operator": _Field(lambda value: value in _ALL, f"one of {', '.join(_ALL)}", required=True),
    "name": _Field(_is_line, "one line of text"),
    "input": _Field(
        lambda value: _are_counts(value, 4),
        "[batch, channels, height, width], all positive integers",
        required=True,
    ),
    "kernel_size": _Field(*_PAIR, _FILTERS, required=True),
    "stride": _Field(*_PAIR, _FILTERS),
    "padding": _Field(
        lambda value: value in ("same", "valid") or _is_pair(value, least=0) or _is_sides(value),
        'an integer from 0 up, [height, width], [[top, bottom], [left, right]], "same" or "valid"',
        _FILTERS,
    ),
    "dilation": _Field(*_PAIR, _FILTERS),
    "multiplier": _Field(*_COUNT, _FILTERS),
    "out_channels": _Field(*_COUNT, _PRODUCTS, required=True),
    "bias": _Field(*_SWITCH),
    "mid_bias": _Field(*_SWITCH, ("separable",)),
    "residual": _Field(*_SWITCH, _PRODUCTS),
    "activation": _Field(*_ACTIVATION),
    "mid_activation": _Field(*_ACTIVATION, ("separable",)),
}


def read_workload_file(path: Path) -> list[Workload]:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise WorkloadError(f"{path} cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise WorkloadError(f"{path} is not UTF-8 text; save it as UTF-8 ({error})") from error
    except (ValueError, RecursionError) as error:
        raise WorkloadError(f"{path} is not valid TOML: {error}") from error

    entries = document.pop("workload", None)
    if document:
        raise WorkloadError(f"{path}: {next(iter(document))!r} is outside any [[workload]] entry")
    if not (type(entries) is list and entries and all(type(it) is dict for it in entries)):
        raise WorkloadError(f"{path} has no entries; start each with a line [[workload]]")

    workloads: dict[str, Workload] = {}
    for number, entry in enumerate(entries, 1):
        name = str(entry.get("name", "")).strip() or f"{path.stem}_{number}"
        try:
            _check_fields(entry)
            if name in workloads:
                raise WorkloadError("'name' is also that of an earlier entry")
            workloads[name] = Workload(path.stem, name, _case(entry))
            workloads[name].check()
        except WorkloadError as error:
            label = f" ({name!r})" if "name" in entry else ""
            raise WorkloadError(f"{path}, workload {number}{label}: {error}") from error
    return list(workloads.values())


def _check_fields(entry: dict[str, Any]) -> None:
    for key, value in entry.items():
        if key not in _FIELDS:
            raise WorkloadError(f"{key!r} is not a field; choose from {', '.join(_FIELDS)}")
        if not _FIELDS[key].accepts(value):
            shown = json.dumps(value, default=str)
            limit = f"; no number may exceed {MAX_AXIS}" * _is_too_large(value)
            raise WorkloadError(f"{key!r} must be {_FIELDS[key].wanted}, but is {shown}{limit}")
    for key, field in _FIELDS.items():
        applies = key == "operator" or entry["operator"] in field.operators
        if key in entry and not applies:
            raise WorkloadError(f"{key!r} does not apply to a {entry['operator']} layer")
        if key not in entry and applies and field.required:
            raise WorkloadError(f"{key!r} is missing; it must be {field.wanted}")


def _case(entry: dict[str, Any]) -> Case:
    def pair(key: str) -> Pair:
        height, width = per_axis(key, entry.get(key, 1))
        return height, width

    is_depthwise = entry["operator"] == "depthwise"
    options = Options(
        pair("stride"),
        read_padding(entry.get("padding", 0)),
        pair("dilation"),
        entry.get("activation" if is_depthwise else "mid_activation"),
        None if is_depthwise else entry.get("activation"),
    )
    extras = {
        "depthwise_bias": entry.get("mid_bias", entry.get("bias")),
        "pointwise_bias": entry.get("bias"),
        "residual": entry.get("residual"),
    }
    return Case(
        entry["operator"],
        tuple(entry["input"]),
        pair("kernel_size"),
        entry.get("multiplier", 1),
        entry.get("out_channels", 1),
        options,
        extras=frozenset(name for name, is_present in extras.items() if is_present),
    )
