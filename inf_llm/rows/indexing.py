"""Brings a row's index up to date: its words and, unless blocks are stored, the keys of a few heads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..search.heads import BLOCK_SIZE
from ..search.reading import reading_all, reading_pieces, with_heads
from .driver import Pause, Script
from .finder import Finder
from .history import History

_SPELLED_AT_ONCE = 2**18  # Tokens. Their words take about as long to index as a pass does to run.


@dataclass(frozen=True)
class Indexing:
    """Its scripts pause after each pass's worth of work. The `given` tokens are the row's last."""

    history: History
    finder: Finder

    def up_to(self, blocks: int, given: range) -> Script:
        history = self.history
        yield from self._words(blocks, given)
        needs_keys = not history.config.retrieves  # Beside each token's lookup, the heads add nothing to the words.
        for _ in self.finder.calibrating(needs_keys):
            yield Pause()
        if needs_keys:
            history.index = with_heads(history.index, self.finder)
        if history.config.memory == "index":
            for index in reading_all(history.index, self.finder.keys):
                history.index = index
                yield self._pause_at(min(index.keys.num_blocks, blocks) * BLOCK_SIZE, given)

    def pieces(self, numbers: Sequence[int]) -> Script:
        for index in reading_pieces(self.history.index, numbers, self.finder.keys):
            self.history.index = index
            yield Pause()

    def _words(self, blocks: int, given: range) -> Script:
        history = self.history
        assert history.ids
        ids = history.ids.all()
        tokens = range(history.index.num_blocks * BLOCK_SIZE, blocks * BLOCK_SIZE)
        for first in tokens[::_SPELLED_AT_ONCE]:
            if first > tokens.start:  # Where the heads are to read it all, their progress is what counts.
                yield Pause() if history.config.memory == "index" else self._pause_at(first, given)
            starts = range(first, min(first + _SPELLED_AT_ONCE, tokens.stop), BLOCK_SIZE)
            history.index = history.index.with_blocks([self.finder.spell(ids, at, at + BLOCK_SIZE) for at in starts])

    def _pause_at(self, token: int, given: range) -> Pause:
        return Pause(done=given.stop - (self.history.num_tokens - token))
