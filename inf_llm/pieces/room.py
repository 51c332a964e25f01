"""One limit for the caches that keep what a process has read."""

from __future__ import annotations

import math
import threading
import weakref
from typing import Protocol

from ..system.machine import release_freed_memory


class Tenant(Protocol):
    """A cache. Its times are those of `time.monotonic`."""

    nbytes: int

    @property
    def oldest_use(self) -> float:
        """When the entry that was used longest ago was used; infinity if it has none."""

    def evict(self) -> None:
        """Drop that entry."""


class Room:
    """The entry that was used longest ago goes first, whichever tenant has it."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.lock = threading.RLock()
        self.tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()

    @property
    def nbytes(self) -> int:
        return sum(tenant.nbytes for tenant in list(self.tenants))

    def shrink_to(self, nbytes: int, used_before: float = math.inf) -> bool:
        """Whether that could be done by evicting only what was last used before that time."""
        with self.lock:
            while self.nbytes > nbytes:
                tenant = min(self.tenants, key=lambda tenant: tenant.oldest_use, default=None)
                if tenant is None or tenant.oldest_use >= used_before:
                    return False
                tenant.evict()
            return True

    def give_up(self, nbytes: int) -> bool:
        """For a request that lacks so much memory. If all that is kept would not be enough, nothing is lost."""
        if nbytes > self.nbytes:
            return False
        self.shrink_to(self.nbytes - nbytes)
        release_freed_memory()
        return True
