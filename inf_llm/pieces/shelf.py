"""What a place that keeps pieces must do."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Protocol

from torch import Tensor

Planes = Mapping[str, Tensor]  # A piece's keys and values in every layer, each [KV heads, tokens, ...].


class Shelf(Protocol):
    @property
    def nbytes(self) -> int: ...

    @property
    def limit(self) -> int: ...

    def touch(self, keys: Iterable[str]) -> float:
        """Count those that it has as used now. Returns a time, on its own clock, that is not after that use."""

    def get(self, key: str) -> Planes | None: ...

    def put(self, key: str, planes: Planes, since: float) -> None:
        """It evicts nothing that has been used `since` that time, and so may not keep this piece.

        Otherwise a text that is larger than the limit would push out each of its pieces just before it came again.
        """

    def clear(self) -> None: ...
