"""Keeps a graph's folded weights, and folds again when their sources change."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

_version = attrgetter("_version")


@dataclass(eq=False)
class _Entry:
    folded: Sequence[Tensor]
    versions: list[int]
    watchers: list[object]


# The ids of each entry's sources that an optimiser may train
_trainable: weakref.WeakKeyDictionary[_Entry, set[int]] = weakref.WeakKeyDictionary()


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
                if ids := {id(source) for source in sources if source.requires_grad}:
                    _trainable[entry] = ids
                    _watch_optimisers()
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


@cache
def _watch_optimisers() -> None:
    """Fused ones write to their parameters without raising the versions."""
    register_optimizer_step_post_hook(torch.compiler.disable(_outdate_entries))


def _outdate_entries(optimiser: Optimizer, *_: object) -> None:
    for reference in _trainable.keyrefs():
        if (entry := reference()) and entry.versions:
            stepped = (id(it) for group in optimiser.param_groups for it in group["params"])
            if not _trainable[entry].isdisjoint(stepped):
                entry.versions = []
