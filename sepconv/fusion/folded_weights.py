"""Keeps a graph's folded weights, and folds again when their sources change."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import Tensor

_version = attrgetter("_version")


@dataclass
class _Entry:
    folded: Sequence[Tensor]
    versions: list[int]
    watchers: list[object]


class FoldedWeights:
    """Dynamo runs one graph for all modules that look alike, so each has an entry of its own."""

    def __init__(self, fold: Callable[..., Sequence[Tensor]]) -> None:
        self._fold = fold
        self._entries: dict[tuple[int, ...], _Entry] = {}

    def of(self, sources: Sequence[Tensor]) -> Sequence[Tensor]:
        addresses, versions = tuple(map(Tensor.data_ptr, sources)), list(map(_version, sources))
        entry = self._entries.get(addresses)
        if entry is not None and entry.versions == versions:
            return entry.folded
        with torch.inference_mode(False), torch.no_grad():
            folded = self._fold(*sources)
            if entry is None:
                entry = _Entry(folded, versions, self._watch(sources, addresses))
                return self._entries.setdefault(addresses, entry).folded
            for old, new in zip(entry.folded, folded, strict=True):
                old.copy_(new)  # a CUDA graph may hold its address
        entry.versions = versions
        return entry.folded

    def _watch(self, sources: Sequence[Tensor], addresses: tuple[int, ...]) -> list[object]:
        """An entry goes with the memory of any source, whose address may then be used again."""
        entries = self._entries

        def forget(_: object) -> None:
            entries.pop(addresses, None)

        return [weakref.ref(source.untyped_storage(), forget) for source in sources]
