"""Brings a row's index up to date: its words, and the keys of a few heads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..search.heads import BLOCK_SIZE
from ..search.reading import reading_all, reading_samples, with_heads
from .context_manager import ContextManager
from .driver import Pause, Script
from .finder import Finder

_SPELLED_AT_ONCE = 2**18  # Tokens. Their words take about as long to index as a pass does to run.


@dataclass(frozen=True)
class Indexing:
    """Its scripts pause after each pass's worth of work. The `given` tokens are the row's last."""

    row: ContextManager
    finder: Finder

    def words(self, blocks: int, given: range, counts: bool) -> Script:
        """Of the first `blocks`. It `counts` as the call's progress unless slower work is to follow."""
        row = self.row
        text = row.text(given)
        tokens = range(row.index.num_blocks * BLOCK_SIZE, blocks * BLOCK_SIZE)
        for first in tokens[::_SPELLED_AT_ONCE]:
            if first > tokens.start:
                yield Pause(text.done_at(first)) if counts else Pause()
            starts = range(first, min(first + _SPELLED_AT_ONCE, tokens.stop), BLOCK_SIZE)
            row.index = row.index.with_blocks([self.finder.spell(text.ids, at, at + BLOCK_SIZE) for at in starts])

    def heads(self, for_keys: bool) -> Script:
        """Find the model's heads that look at a request and, `for_keys`, those that retrieve."""
        for _ in self.finder.calibrating(for_keys):
            yield Pause()
        if for_keys:
            self.row.index = with_heads(self.row.index, self.finder)

    def keys(self, blocks: int, given: range) -> Script:
        row = self.row
        for index in reading_all(row.index, self.finder.keys):
            row.index = index
            yield Pause(row.text(given).done_at(min(row.index.keys.num_blocks, blocks) * BLOCK_SIZE))

    def samples(self, numbers: Sequence[int]) -> Script:
        """The keys of these parts of a text that is skimmed."""
        row = self.row
        for index in reading_samples(row.index, numbers, self.finder.keys):
            row.index = index
            yield Pause()
