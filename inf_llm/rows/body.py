"""Reads a row's tokens into its body, which may lag behind its ids."""

from __future__ import annotations

from array import array
from dataclasses import dataclass

from ..attention.scheduler import in_chunks
from ..attention.steps import body_steps
from ..pieces.cuts import pieces_of
from ..pieces.store import Reuse
from .driver import Script
from .finder import Finder
from .history import History
from .pieces import PieceReading


@dataclass(frozen=True)
class Body:
    """A body that fits is read exactly, and a longer one as pieces. So its keys depend on its tokens alone.

    Unless the caller `wants_outputs`, it may get none for the body's tokens.
    """

    history: History
    finder: Finder | None
    chunk_size: int
    reuse: Reuse | None = None
    wants_outputs: bool = False

    @property
    def ids(self) -> array[int]:
        assert self.history.ids
        return self.history.ids.all()

    def catch_up(self) -> Script:
        return self.read_up_to(self.history.num_tokens, range(0))

    def read_up_to(self, stop: int, given: range) -> Script:
        """The `given` tokens are the row's last."""
        history = self.history
        exact_up_to = history.store.config.exact_up_to
        if history.ids and stop <= exact_up_to:
            history.keep_exact(exact_up_to)
        if history.body.num_tokens >= stop:
            return
        if stop > exact_up_to and history.store.reads_pieces:
            yield from self._in_pieces(stop, given)
        else:
            yield from self._in_order(stop, given)

    def _in_pieces(self, stop: int, given: range) -> Script:
        history = self.history
        assert self.finder
        pieces = pieces_of(self.ids[:stop], self.finder.markup, history.store.config)
        if history.body.num_tokens <= history.exact_until:
            history.keep_exact(pieces[0].tokens.stop)  # The first piece has no preface, so it is exact.
        yield from PieceReading(history, given, self.chunk_size, self.reuse, self.wants_outputs).script(pieces)

    def _in_order(self, stop: int, given: range) -> Script:
        history = self.history
        start = history.body.num_tokens
        first_given = history.num_tokens - len(given)
        steps = body_steps(start, stop, history.store.config)
        own = given[max(start - first_given, 0) : max(stop - first_given, 0)]
        yield from in_chunks(history.body, steps, self.ids[start : min(first_given, stop)], own, self.chunk_size)
