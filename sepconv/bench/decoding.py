"""From parsed JSON to dataclasses, with an error that says where a value does not fit."""

import json
from dataclasses import MISSING, fields
from functools import cache
from types import UnionType
from typing import Any, cast, get_args, get_origin

_LARGEST = 1e30  # which also keeps out NaN and infinity
_SCALARS: dict[object, tuple[tuple[type, ...], str]] = {
    str: ((str,), "text"),
    bool: ((bool,), "true or false"),
    int: ((int,), "an integer from 0 up"),
    float: ((int, float), "a number from 0 up"),
}


def decode[Decoded](kind: type[Decoded], value: Any) -> Decoded:
    return cast(Decoded, _decode(kind, value, ""))


def _decode(kind: Any, value: Any, where: str) -> Any:
    if isinstance(kind, UnionType):
        return None if value is None else _decode(get_args(kind)[0], value, where)
    if kind in _SCALARS:
        types, wanted = _SCALARS[kind]
        fits = type(value) in types and (kind is str or 0 <= value < _LARGEST)
        _require(fits, wanted, value, where)
        return value
    if get_origin(kind) is list:
        _require(type(value) is list, "a list", value, where)
        return [_decode(get_args(kind)[0], it, f"{where}[{n}]") for n, it in enumerate(value)]
    _require(type(value) is dict, "an object", value, where)
    if get_origin(kind) is dict:
        return {k: _decode(get_args(kind)[1], it, f"{where}[{k!r}]") for k, it in value.items()}
    kinds, required = _fields(kind)
    if missing := required - value.keys():
        raise ValueError(f"{where or 'it'} has no {min(missing)!r}")
    if unknown := value.keys() - kinds.keys():
        raise ValueError(f"{where or 'it'} has the unknown field {min(unknown)!r}")
    prefix = f"{where}." if where else ""
    return kind(**{name: _decode(kinds[name], it, prefix + name) for name, it in value.items()})


def _require(fits: bool, wanted: str, value: Any, where: str) -> None:
    if not fits:
        raise ValueError(f"{where} must be {wanted}, but is {json.dumps(value)[:40]}")


@cache
def _fields(kind: Any) -> tuple[dict[str, Any], set[str]]:
    required = {it.name for it in fields(kind) if it.default is it.default_factory is MISSING}
    return {it.name: it.type for it in fields(kind)}, required
