"""All that one row remembers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .paged_state import PagedState
from .state import LayerState, Stored
from .store import Store


@dataclass(frozen=True)
class CacheStats:
    """`tokens` read; blocks stored and last retrieved, in a layer that retrieves; `bytes` in all layers."""

    tokens: int
    blocks_stored: int
    blocks_retrieved: int
    bytes: int

    @property
    def bytes_per_token(self) -> float:
        return self.bytes / max(self.tokens, 1)


class RowCache:
    """A state for each kind of layer. Rows that share a `store` can run in one batch."""

    def __init__(self, store: Store, states: Sequence[LayerState] = ()) -> None:
        self.store = store
        self.states = states or [PagedState(pool) for pool in store.pools]

    @property
    def num_tokens(self) -> int:
        return self.states[0].num_tokens

    @property
    def managers(self) -> dict[int, ContextManager]:
        return {number: ContextManager(self, number) for number in sorted(self.store.kind_of)}

    def stats(self) -> CacheStats:
        stored, retrieved = max(state.blocks() for state in self.states)
        return CacheStats(self.num_tokens, stored, retrieved, sum(each.nbytes for each in self.managers.values()))

    def fork(self) -> RowCache:
        return RowCache(self.store, [state.fork() for state in self.states])

    def __deepcopy__(self, memo: dict[int, object]) -> RowCache:
        return self.fork()

    def can_truncate(self, length: int) -> bool:
        return all(state.can_truncate(length) for state in self.states)

    def truncate(self, length: int) -> None:
        if not self.can_truncate(length):
            raise ValueError(f"cannot truncate these {self.num_tokens} tokens to {length}; read them again instead")
        for state in self.states:
            state.truncate(length)

    def export(self) -> list[Stored]:
        layers = {number: stored for state in self.states for number, stored in state.export().items()}
        return [layers[number] for number in sorted(layers)]


class ContextManager:
    """One row's keys and values, as one layer sees them. The layers of a row fork and truncate together."""

    def __init__(self, row: RowCache, layer: int) -> None:
        self._row, self._layer, self._state = row, layer, row.states[row.store.kind_of[layer]]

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
        return self._state.nbytes(self._layer)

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
