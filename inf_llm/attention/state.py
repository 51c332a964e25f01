"""What the rest of the core needs from a kind of layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from torch import Tensor

from ..lookup.base import Role

Stored = tuple[dict[str, Tensor], dict[str, int]]  # One layer of a row, as host tensors and numbers.


@dataclass(frozen=True)
class Step:
    """It sees what it would as the rest of a step that began `lag` tokens earlier."""

    size: int
    role: Role
    lag: int = 0


@dataclass(frozen=True)
class Columns:
    """A pass's input has `count` tokens in all, padding included. Each row's come just before one of the `ends`."""

    ends: Sequence[int]
    count: int


class LayerState(Protocol):
    """What one row holds in all layers of one kind, so that its bookkeeping happens once and not once a layer.

    Each kind also has a `plan`, which appends a pass's tokens to several rows.
    """

    @property
    def num_tokens(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def fork(self) -> Self: ...

    def can_truncate(self, length: int) -> bool: ...

    def truncate(self, length: int) -> None: ...

    def export(self) -> Mapping[int, Stored]: ...

    def restore(self, layers: Sequence[Stored]) -> None:
        """Fill an empty state, given all layers of a row. Raises ValueError or KeyError if they do not fit."""
