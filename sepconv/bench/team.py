"""The processes that share a run under torchrun. Without torchrun, the team is one process.

They talk through torchrun's own key-value store. A process group would add connections between
all hosts, and threads that can abort a process as it exits.
"""

import os
import pickle
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

_POLL_SECONDS = 0.02  # a wait inside the store would time out, and ignore Ctrl-C
_GONE = b"gone"


class TeamError(Exception):
    """The processes cannot work together."""


@dataclass
class Team:
    rank: int = 0
    local_rank: int = 0  # on its host
    size: int = 1
    store: Any = None
    _meetings: int = 0

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather[Item](self, item: Item) -> list[Item]:
        """Every process's item. It returns when all have called it."""
        if self.size == 1:
            return [item]
        try:
            keys = self._post(pickle.dumps(item))
            while not self.store.check(keys):
                time.sleep(_POLL_SECONDS)
            messages = [self.store.get(key) for key in keys]
        except dist.DistError as error:
            raise TeamError(f"torchrun's first host does not answer: {error}") from error
        if _GONE in messages:
            raise TeamError(f"the process of rank {messages.index(_GONE)} has left the run")
        return [pickle.loads(message) for message in messages]

    def leave(self) -> None:
        """So that no process on another host waits for this one in vain."""
        with suppress(dist.DistError):
            self._post(_GONE)

    def _post(self, message: bytes) -> list[str]:
        self._meetings += 1
        keys = [f"{self._meetings}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], message)
        return keys

    def wait(self) -> None:
        self.gather(None)

    def share[Item](self, items: Sequence[Item], model: str) -> list[Item]:
        """Each model of GPU gets all of the items, dealt out among the processes that have one."""
        alike = [rank for rank, it in enumerate(self.gather(model)) if it == model]
        return list(items[alike.index(self.rank) :: len(alike)])

    @contextmanager
    def turn(self) -> Iterator[None]:
        """One process at a time on each host, and only once the others have come to rest."""
        last = max(self.gather(self.local_rank))
        for _ in range(self.local_rank):
            self.wait()
        yield
        for _ in range(self.local_rank, last + 1):
            self.wait()

    def require_a_gpu_each(self, uuid: str | None) -> None:
        """A team with no GPU at all is fine: it shares the checks on the emulator."""
        uuids = self.gather(uuid)
        if any(uuids) and len(set(uuids) - {None}) < self.size:
            raise TeamError(
                f"there are more processes ({self.size}) than GPUs ({len(set(uuids) - {None})}); "
                "start torchrun with --nproc-per-node=gpu"
            )


@contextmanager
def joining() -> Iterator[Team]:
    """It must come before the first use of CUDA, which fixes the GPUs that a process sees."""
    if not (dist.is_available() and dist.is_torchelastic_launched()):
        yield Team()
        return
    local_rank = int(os.environ["LOCAL_RANK"])
    # Unlike torch.cuda.set_device(), this reaches the processes that a measurement starts.
    os.environ["CUDA_VISIBLE_DEVICES"] = own_gpu(os.environ.get("CUDA_VISIBLE_DEVICES"), local_rank)
    store, rank, size = next(dist.rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    team = Team(rank, local_rank, size, dist.PrefixStore(f"sepconv/{attempt}", store))
    try:
        yield team
    finally:
        team.leave()


def own_gpu(visible: str | None, local_rank: int) -> str:
    """The value of CUDA_VISIBLE_DEVICES for one process of a host."""
    if visible is None:
        return str(local_rank)
    return "".join(visible.split(",")[local_rank : local_rank + 1]).strip()
