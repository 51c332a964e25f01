"""Brings a row's index up to date: its words and, unless blocks are stored, the keys of a few heads."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..config import CHUNK_SIZE
from ..search.heads import BLOCK_SIZE, HeadKeys
from ..search.index import PIECE, PIECE_LEAD_IN
from .driver import Pause, Script
from .finder import Finder
from .history import History

_SPELLED_AT_ONCE = 2**18  # Tokens. Their words take about as long to index as a pass does to run.
_LEAD_IN = 64  # Tokens that are read before a part of a text, so that its first words have their sentence.
_PART = CHUNK_SIZE - 2 * _LEAD_IN
_PIECES_AT_ONCE = 12  # They fill a pass.


@dataclass(frozen=True)
class Indexing:
    """Its scripts pause before each pass's worth of work. The `given` tokens are the row's last."""

    history: History
    finder: Finder

    def words(self, blocks: int, given: range) -> Script:
        history = self.history
        for number, part in enumerate(_parts(history.index.num_blocks, blocks, _SPELLED_AT_ONCE)):
            if number:  # Where the heads are to read it all, their progress is what counts.
                yield Pause() if history.store.config.indexes_keys else self._pause_at(part.start, given)
            texts = [self.finder.spell(self._ids, start, start + BLOCK_SIZE) for start in part[::BLOCK_SIZE]]
            history.index = history.index.with_blocks(texts)

    def keys(self, blocks: int, given: range) -> Script:
        """From the lower layers. A skimmed text gets none."""
        history = self.history
        for _ in self.finder.calibrating():
            yield Pause()
        if not history.index.keys.heads:
            history.index = history.index.with_keys(HeadKeys.empty(self.finder.heads, history.store.layout.layers))
        keys = history.index.keys
        if not (keys.heads and history.store.config.indexes_keys) or keys.num_blocks >= blocks:
            return
        # Parts start at fixed places, so that a text's keys do not depend on how many calls it came in.
        keys = keys.blocks(0, keys.num_blocks - keys.num_blocks % (_PART // BLOCK_SIZE))
        for part in _parts(keys.num_blocks, blocks, _PART):
            yield self._pause_at(part.start, given)
            lead_in = min(part.start, _LEAD_IN)
            ids = self._ids[part.start - lead_in : part.stop]
            keys = keys.with_parts(*self.finder.read_keys([ids], lead_in, keys.heads))
            history.index = history.index.with_keys(keys)

    def pieces(self, numbers: Sequence[int]) -> Script:
        """Those of a skimmed text that no earlier query has needed."""
        history = self.history
        missing = [number for number in numbers if number not in history.index.pieces]
        for first in range(0, len(missing), _PIECES_AT_ONCE):
            yield Pause()
            some = missing[first : first + _PIECES_AT_ONCE]
            keys = self.finder.read_keys(list(map(self._piece, some)), PIECE_LEAD_IN, history.index.keys.heads)
            history.index = history.index.with_pieces(dict(zip(some, keys, strict=True)))

    def _pause_at(self, token: int, given: range) -> Pause:
        return Pause(done=given.stop - (self.history.num_tokens - token))

    def _piece(self, number: int) -> array[int]:
        """With its lead-in. The first piece has nothing before it, so its own start leads in."""
        start = number * PIECE * BLOCK_SIZE
        first = max(start - PIECE_LEAD_IN, 0)
        return self._ids[first : first + PIECE_LEAD_IN] + self._ids[start : start + PIECE * BLOCK_SIZE]

    @property
    def _ids(self) -> array[int]:
        assert self.history.ids
        return self.history.ids.all()


def _parts(first_block: int, stop_block: int, size: int) -> Iterator[range]:
    """These blocks' tokens, `size` at a time."""
    stop = stop_block * BLOCK_SIZE
    return (range(start, min(start + size, stop)) for start in range(first_block * BLOCK_SIZE, stop, size))
