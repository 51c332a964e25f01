"""A row's token ids."""

from __future__ import annotations

import copy
from array import array
from collections.abc import Sequence

from torch import Tensor

_LISTED_AT_ONCE = 2**18  # As a list, ids take ten times the memory.


class Ids:
    """Fetching a decoded one from a GPU at once would make the host wait at every step."""

    def __init__(self) -> None:
        self.length = 0
        self._on_host = array("i")
        self._on_device: list[Tensor] = []

    def all(self) -> array[int]:
        for ids in self._on_device:
            self._on_host.extend(ids.tolist())
        self._on_device = []
        return self._on_host

    def extend(self, ids: Sequence[int] | Tensor) -> None:
        self.length += len(ids)
        if not isinstance(ids, Tensor):
            self.all().extend(ids if isinstance(ids, array) and ids.typecode == "i" else iter(ids))
        elif ids.is_cpu:
            for part in ids.split(_LISTED_AT_ONCE) if len(ids) > _LISTED_AT_ONCE else [ids]:
                self.all().extend(part.tolist())
        else:
            self._on_device.append(ids.clone())

    def fork(self) -> Ids:
        twin = copy.copy(self)
        twin._on_host = self._on_host[:]
        twin._on_device = self._on_device[:]
        return twin

    def truncate(self, length: int) -> None:
        del self.all()[length:]
        self.length = length
