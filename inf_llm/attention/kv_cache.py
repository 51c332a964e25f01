"""The keys, values and recurrent states of one sequence of tokens."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Self

from torch import Tensor

from .paged_state import PagedState
from .recurrent_state import RecurrentState
from .state import LayerState, Stored
from .store import Store


class KVCache:
    """A state for each kind of layer. Rows that share a `store` can run in one batch."""

    def __init__(self, store: Store, is_scratch: bool = False) -> None:
        self.store = store
        self.paged = [PagedState(pool, is_scratch) for pool in store.pools]
        self.recurrent = RecurrentState(store.layout) if store.layout.recurrent and store.is_kept else None

    @property
    def states(self) -> Sequence[LayerState]:
        return [*self.paged, self.recurrent] if self.recurrent else self.paged

    @property
    def num_tokens(self) -> int:
        return self.paged[0].num_tokens

    @property
    def nbytes(self) -> int:
        return sum(state.nbytes for state in self.states)

    def state_of(self, layer: int) -> PagedState:
        return self.paged[self.store.kind_of[layer]]

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.paged = [state.fork() for state in self.paged]
        twin.recurrent = self.recurrent and self.recurrent.fork()
        return twin

    def head(self, length: int) -> Self:
        """A fork with as many of the first `length` tokens as can be had."""
        twin = self.fork()
        twin.truncate(self.nearest_stop(min(length, self.num_tokens)))
        return twin

    @property
    def borrowed(self) -> int:
        """The blocks of a lender that each token takes."""
        return max((state.table.borrowed for state in self.paged), default=0)

    def borrow_blocks(self, lender: KVCache, length: int, count: int) -> None:
        for own, other in zip(self.paged, lender.paged, strict=True):
            own.borrow_blocks(other, length, count)

    def pin(self, ranges: Sequence[range]) -> bool:
        fit = [state.pin(ranges) for state in self.paged]
        return all(fit)

    @property
    def drawn(self) -> Tensor | None:
        """As a `PagedState`'s, for the kind of layer that sees furthest."""
        return self.paged[self.store.main_kind].drawn

    def count_as_drawn(self, drawn: Tensor) -> None:
        self.paged[self.store.main_kind].count_as_drawn(drawn)

    def can_truncate(self, length: int) -> bool:
        return all(state.can_truncate(length) for state in self.states)

    def nearest_stop(self, length: int) -> int:
        """The most tokens, up to `length`, to which the row can be truncated."""
        stops = (length, 0, *(self.recurrent.checkpoints if self.recurrent else ()))
        return max(stop for stop in stops if stop <= length and self.can_truncate(stop))

    def truncate(self, length: int) -> None:
        for state in self.states:
            state.truncate(length)

    def export(self) -> list[Stored]:
        layers = {number: stored for state in self.states for number, stored in state.export().items()}
        return [layers[number] for number in sorted(layers)]
