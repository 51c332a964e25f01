"""What the rest of the core needs from a kind of layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, Self

from torch import Tensor

from ..kernels.inputs import Inputs
from ..lookup.base import Role

Stored = tuple[dict[str, Tensor], dict[str, int]]  # One layer of a row, as host tensors and numbers.


@dataclass(frozen=True)
class Step:
    size: int
    role: Role
    opens_prompt: bool = False


class LayerPlan(Protocol):
    """Appends one pass's tokens to its rows, in all layers of one kind."""

    def attend(self, number: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Un-rotated q [B, H, L, D] and k, v [B, G, L, D] -> [B, L, H, D], with zeros at padding."""


class LayerState(Protocol):
    """What one row holds in all layers of one kind, so that its bookkeeping happens once and not once a layer."""

    @property
    def num_tokens(self) -> int: ...

    def blocks(self) -> tuple[int, int]:
        """Blocks stored outside the window, and blocks that the latest step attended to."""

    def nbytes(self, number: int) -> int: ...

    @classmethod
    def plan(
        cls, rows: Sequence[Self], steps: Sequence[Sequence[Step]], width: int, upcoming: int, inputs: Inputs
    ) -> AbstractContextManager[LayerPlan]: ...

    def keys(self, number: int, start: int, stop: int) -> Tensor:
        """A layer's un-rotated keys for these blocks, fp32 [G, T, D]."""

    def mark_indexed(self, blocks: int) -> None:
        """The transcript has what it needs of the first `blocks`."""

    def forget_passages(self) -> None:
        """Steps in the role PASSAGE are no part of the row's history. This ends their effect on later steps."""

    def fork(self) -> Self: ...

    def can_truncate(self, length: int) -> bool: ...

    def truncate(self, length: int) -> None: ...

    def export(self) -> Mapping[int, Stored]: ...

    def restore(self, layers: Sequence[Stored]) -> None:
        """Fill an empty state, given all layers of a row. Raises ValueError or KeyError if they do not fit."""
