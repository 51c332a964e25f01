"""Brings a row's index up to date. The three values of `memory` differ only in how much of this is done."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ..attention.kv_cache import KVCache
from ..config import CHUNK_SIZE
from ..search.heads import BLOCK_SIZE, Head, HeadKeys, Part, end_to_end, kv_heads, quantise
from ..search.index import PIECE, PIECE_LEAD_IN
from .driver import Pause, Script
from .finder import Finder
from .history import History

_SPELLED_AT_ONCE = 2**18  # Tokens. Their words take about as long to index as a pass does to run.
_LEAD_IN = 64  # Tokens that are read before a part of a text, so that its first words have their sentence.
_PART = CHUNK_SIZE - 2 * _LEAD_IN
_PIECES_AT_ONCE = 12  # They fill a pass.
_PARTS_IN_A_COPY = 128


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
        """From the body if it has them, or else from the lower layers. A skimmed text gets none."""
        history = self.history
        config = history.store.config
        for _ in self.finder.calibrating():
            yield Pause()
        if not history.index.keys.heads:
            history.index = history.index.with_keys(HeadKeys.empty(self.finder.heads, history.store.layout.layers))
        heads = history.index.keys.heads
        if not (heads and config.indexes_keys):
            return
        known = history.index.keys.num_blocks
        if not config.retrieves and known < blocks:  # Parts start at fixed places, however the text arrived.
            known -= known % (_PART // BLOCK_SIZE)
            history.index = history.index.with_keys(history.index.keys.blocks(0, known))
        parts = list(_parts(known, blocks, _PART))
        if config.retrieves:
            self._add_keys(list(_stored_keys(history.body, parts, heads)))
            return
        for part in parts:
            yield self._pause_at(part.start, given)
            lead_in = min(part.start, _LEAD_IN)
            self._add_keys(self.finder.read_keys([self._ids[part.start - lead_in : part.stop]], lead_in, heads))

    def pieces(self, numbers: Sequence[int]) -> Script:
        """Those of a skimmed text that no earlier query has needed."""
        history = self.history
        missing = [number for number in numbers if number not in history.index.pieces]
        for first in range(0, len(missing), _PIECES_AT_ONCE):
            yield Pause()
            some = missing[first : first + _PIECES_AT_ONCE]
            keys = self.finder.read_keys(list(map(self._piece, some)), PIECE_LEAD_IN, history.index.keys.heads)
            history.index = history.index.with_pieces(dict(zip(some, keys, strict=True)))

    def _add_keys(self, parts: Sequence[Part]) -> None:
        index = self.history.index
        self.history.index = index.with_keys(index.keys.with_parts(*parts))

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


def _stored_keys(body: KVCache, parts: Sequence[range], heads: Sequence[Head]) -> Iterator[Part]:
    """They are rounded where they lie, and many parts come to the host together, since each copy waits for a GPU."""
    layout = body.store.layout
    stored = kv_heads(heads, layout.layers)

    def rounded(tokens: range) -> Part:
        keys = [body.keys(layer, tokens.start, tokens.stop)[head].to(layout.devices[0]) for layer, head in stored]
        return quantise(torch.stack(keys))

    for first in range(0, len(parts), _PARTS_IN_A_COPY):
        keys, scales = end_to_end(list(map(rounded, parts[first : first + _PARTS_IN_A_COPY])))
        yield keys.cpu(), scales.cpu()
