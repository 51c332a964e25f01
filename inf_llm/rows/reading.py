"""What one call gives a row, and what it brings for reading that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..pieces.store import Reuse
from .finder import Finder


@dataclass(frozen=True)
class Tokens:
    """Their `ids`, and the `numbers` by which the caller knows them."""

    ids: Sequence[int] | Tensor
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, part: slice) -> Tokens:
        return Tokens(self.ids[part], self.numbers[part])


@dataclass(frozen=True)
class Reading:
    """Of a prompt, the caller gets the output for the last token, or for each if it `wants_outputs`.

    `before_request` is told how many tokens the row has before its prompt's end, once it has read those. That is the
    point from which to ask something else.
    """

    patch_finder: Finder | None
    chunk_size: int
    reuse: Reuse | None = None
    wants_outputs: bool = False
    before_request: Callable[[int], None] | None = None

    @property
    def finder(self) -> Finder:
        """A model that is not patched has none, and its rows keep no ids, so they never ask."""
        assert self.patch_finder
        return self.patch_finder
