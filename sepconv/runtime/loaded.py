"""Which kernels stay loaded: those that something holds, and the most recently asked for."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from weakref import WeakValueDictionary

MAX_RECENT_KERNELS = 512  # several models' worth; an older one comes back from the disk cache


class LoadedKernels[Loaded]:
    """It only drops references. A kernel arranges to be unloaded when its last one goes."""

    def __init__(self) -> None:
        self._alive: WeakValueDictionary[str, Loaded] = WeakValueDictionary()
        self._recent: OrderedDict[str, Loaded] = OrderedDict()
        self._lock = threading.Lock()

    def __contains__(self, source: str) -> bool:
        return source in self._alive

    def get(self, source: str, load: Callable[[], Loaded]) -> Loaded:
        kernel = self._alive.get(source)
        if kernel is None:
            kernel = load()  # outside the lock, so that threads can build side by side
        with self._lock:
            kernel = self._recent[source] = self._alive.setdefault(source, kernel)
            self._recent.move_to_end(source)
            while len(self._recent) > MAX_RECENT_KERNELS:
                self._recent.popitem(last=False)
        return kernel
