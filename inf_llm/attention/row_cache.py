"""All that one row remembers."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..lookup.transcript import Finder, Transcript, index_block_size
from ..search.heads import HeadIndex, kv_heads, quantise
from ..search.passages import Source
from .paged_state import PagedState
from .recurrent_state import RecurrentState
from .state import LayerState, Stored
from .store import Store

_BLOCKS_AT_ONCE = 64


@dataclass(frozen=True)
class CacheStats:
    """`tokens` read; blocks stored and last retrieved, in a layer that retrieves; `bytes` in all layers.

    `sources` are the ranges of the row's tokens that were read again for its last prompt and the answer so far.
    """

    tokens: int
    blocks_stored: int
    blocks_retrieved: int
    bytes: int
    sources: tuple[Source, ...] = ()

    @property
    def bytes_per_token(self) -> float:
        return self.bytes / max(self.tokens, 1)


class RowCache:
    """A state for each kind of layer. Rows that share a `store` can run in one batch.

    A row with no `transcript` never reads again.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.paged = [PagedState(pool) for pool in store.pools]
        self.recurrent = RecurrentState(store.layout) if store.layout.recurrent and store.is_kept else None
        self.transcript = Transcript() if store.config.reread else None

    @property
    def states(self) -> Sequence[LayerState]:
        return [*self.paged, self.recurrent] if self.recurrent else self.paged

    @property
    def num_tokens(self) -> int:
        return self.paged[0].num_tokens

    @property
    def managers(self) -> dict[int, ContextManager]:
        return {number: ContextManager(self, number) for number in sorted(self.store.kind_of)}

    def stats(self) -> CacheStats:
        stored, retrieved = max(state.blocks() for state in self.paged)
        size, sources = (self.transcript.nbytes, self.transcript.sources) if self.transcript else (0, ())
        size += sum(state.nbytes for state in self.states)
        return CacheStats(self.num_tokens, stored, retrieved, size, sources)

    def fork(self) -> RowCache:
        twin = copy.copy(self)
        twin.paged, twin.recurrent = [state.fork() for state in self.paged], self.recurrent and self.recurrent.fork()
        twin.transcript = self.transcript and self.transcript.fork()
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> RowCache:
        return self.fork()

    def can_truncate(self, length: int) -> bool:
        return all(state.can_truncate(length) for state in self.states)

    def nearest_stop(self, length: int) -> int:
        """The most tokens, up to `length`, to which the row can be truncated."""
        stops = (length, 0, *(self.recurrent.checkpoints if self.recurrent else ()))
        return max(stop for stop in stops if stop <= length and self.can_truncate(stop))

    def truncate(self, length: int) -> None:
        if not self.can_truncate(length):
            raise ValueError(f"cannot truncate these {self.num_tokens} tokens to {length}; read them again instead")
        if length < self.num_tokens:
            self.forget_passages()
            for state in self.states:
                state.truncate(length)
            self.rewind(length)
            if self.transcript:
                self.transcript.keep_ids(length)

    def forget_passages(self) -> None:
        for state in self.paged:
            state.forget_passages()
        if self.transcript:
            self.transcript.sources, self.transcript.question, self.transcript.due = (), range(0), None

    def rewind(self, length: int) -> None:
        """To before token `length` and any passages, in order to read on from there. The transcript keeps its ids."""
        if self.transcript:
            self.transcript.keep_blocks(self.store.config.blocks_at(length), self.store.config.block_size)
        for state in self.states:
            state.rewind(length)
        self.mark_indexed()

    def mark_indexed(self) -> None:
        for state in self.paged:
            state.mark_indexed(self.transcript.blocks if self.transcript else 0)

    def index_blocks(self, finder: Finder, at_least: int) -> None:
        """Add the blocks that have left the window to the transcript's index, if there are `at_least` that many."""
        transcript, config, layers = self.transcript, self.store.config, self.store.layout.layers
        if not transcript or (stop := config.blocks_at(self.num_tokens)) - transcript.blocks < at_least:
            return
        index = transcript.index or HeadIndex.empty(finder.heads, layers, index_block_size(config))
        for start in range(transcript.blocks, stop if index.heads else 0, _BLOCKS_AT_ONCE):
            end, heads = min(start + _BLOCKS_AT_ONCE, stop), kv_heads(index.heads, layers)
            keys = [self.paged[self.store.kind_of[at]].keys(at, start, end)[head].cpu() for at, head in heads]
            index = index.with_parts(quantise(torch.stack(keys)))
        transcript.index, transcript.blocks = index, stop
        self.mark_indexed()

    def export(self) -> list[Stored]:
        layers = {number: stored for state in self.states for number, stored in state.export().items()}
        return [layers[number] for number in sorted(layers)]


class ContextManager:
    """One row's keys and values, as one layer sees them. The layers of a row fork and truncate together."""

    def __init__(self, row: RowCache, layer: int) -> None:
        self._row, self._layer, self._state = row, layer, row.paged[row.store.kind_of[layer]]

    @property
    def num_tokens(self) -> int:
        """Tokens read so far."""
        return self._state.num_tokens

    @property
    def num_blocks(self) -> int:
        """Blocks stored outside the window."""
        return self._state.blocks()[0]

    @property
    def num_retrieved(self) -> int:
        """Blocks that the latest step attended to."""
        return self._state.blocks()[1]

    @property
    def nbytes(self) -> int:
        """Stored keys, values and index, counting in full the pages shared with forks."""
        return self._state.layer_bytes(self._layer)

    def fork(self) -> ContextManager:
        """An independent copy, which shares the pages."""
        return ContextManager(self._row.fork(), self._layer)

    def can_truncate(self, length: int) -> bool:
        """False where the state at `length` is gone."""
        return self._row.can_truncate(length)

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens."""
        self._row.truncate(length)

    def __deepcopy__(self, memo: dict[int, object]) -> ContextManager:
        return self.fork()
