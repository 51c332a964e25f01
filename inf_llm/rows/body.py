"""The cache that holds a row's text."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..attention.kv_cache import KVCache
from ..attention.store import Store


@dataclass(frozen=True)
class OpenPiece:
    """A body's last piece, which begins at the row's token `start`.

    Its `reader` holds so many tokens of `preface` and then its own. It is never changed, so forks of a row share it.
    """

    start: int
    preface: int
    reader: KVCache


class Body(KVCache):
    """Up to `exact_until`, each of its tokens saw all before it. The others were read as pieces, or else in order.

    The last `piece` is kept open, so that it can grow. `tokens_reused` came from a store of pieces.
    """

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.exact_until = store.config.exact_up_to
        self.piece: OpenPiece | None = None
        self.tokens_reused = 0

    def truncate(self, length: int) -> None:
        if length == self.num_tokens:
            return
        super().truncate(length)
        piece = self.piece
        self.piece = None
        if piece and length > piece.start:
            self.piece = replace(piece, reader=piece.reader.head(piece.preface + length - piece.start))

    def keep_exact(self, length: int) -> None:
        """Drop all but its exact tokens, and those past `length`. That far, it is then to be read exactly."""
        kept = min(self.exact_until, length)
        if self.num_tokens > kept:
            self.truncate(self.nearest_stop(kept))
        self.exact_until = length
        self.piece = None


@dataclass(frozen=True)
class Text:
    """All of a row's `ids`. The last of them are those that the call at hand has `given`, by their numbers."""

    ids: array[int]
    given: range

    def split(self, start: int, stop: int) -> tuple[Sequence[int], range]:
        """Of these tokens of the row: the ids of those that came earlier, and the numbers of the others."""
        first_given = len(self.ids) - len(self.given)
        numbers = self.given[max(start - first_given, 0) : max(stop - first_given, 0)]
        return self.ids[start : min(first_given, stop)], numbers

    def done_at(self, token: int) -> int:
        """How far the call has come, once the row's tokens before this one are dealt with."""
        return self.given.stop - (len(self.ids) - token)
