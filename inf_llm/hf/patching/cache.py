"""Our rows inside a stock DynamicCache, which keeps its identity."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin

from ...rows.context_manager import ContextManager
from ...rows.stats import CacheStats


@dataclass
class CacheState:
    """`columns` counts padding too, as generate() does. `unpadded_tail` is how many last columns have none."""

    rows: list[ContextManager] = field(default_factory=list)
    columns: int = 0
    unpadded_tail: int = 0
    is_reading: bool = False  # Stays set if a decoding step is interrupted.

    def select(self, indices: list[int]) -> None:
        """Keep these rows, forking those that appear twice."""
        if self.rows:
            rows = [self.rows[i] for i in indices]
            self.rows = [row.fork() if row in rows[:n] else row for n, row in enumerate(rows)]

    def crop(self, count: int) -> None:
        """Remove the last `count` columns."""
        lengths = [row.num_tokens - count for row in self.rows]
        if count > self.unpadded_tail or not all(map(ContextManager.can_truncate, self.rows, lengths)):
            raise ValueError(f"cannot crop {count} tokens from this inf_llm cache; read the tokens again instead")
        self.rows = list(map(ContextManager.head, self.rows, lengths))
        self.columns -= count
        self.unpadded_tail -= count


class PatchedLayer(CacheLayerMixin):
    """All layers of a cache point to one state, and the first acts for the others.

    Keys are stored by the attention call, which knows where the padding is, so `update` only passes them on.
    """

    is_sliding = False
    supports_early_init = False

    def __init__(self, state: CacheState, index: int) -> None:
        super().__init__()
        self.state = state
        self._acts = index == 0

    def _no_tensors(self) -> NoReturn:
        raise AttributeError("an inf_llm cache has no tensors of keys and values; see cache.crop and cache_stats")

    def _set_tensors(self, value: Tensor | None) -> None:
        if value is not None:
            self._no_tensors()

    keys = values = property(_no_tensors, _set_tensors)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        if not self.state.is_reading:
            raise ValueError("this cache was filled by a model patched with inf_llm, and only such a model can use it")
        return key_states, value_states

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The pools allocate for themselves."""

    def get_seq_length(self) -> int:
        return self.state.columns

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.state.columns + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        vars(self.state).update(vars(CacheState()))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._acts:
            chosen = indices.tolist() if isinstance(indices, Tensor) else list(indices)
            if chosen and isinstance(chosen[0], bool):
                chosen = [i for i, keep in enumerate(chosen) if keep]
            self.state.select(chosen)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._acts:
            self.state.select([i for i in range(len(self.state.rows)) for _ in range(repeats)])

    def crop(self, tokens: int) -> None:
        """Remove -`tokens` columns, or keep `tokens` of them."""
        if self._acts and tokens:
            self.state.crop(int(-tokens if tokens < 0 else max(self.state.columns - tokens, 0)))


def adopt(cache: DynamicCache, new_rows: Callable[[], list[ContextManager]], batch_size: int) -> CacheState:
    """The state inside `cache`, put there now if the cache is empty."""
    if type(cache) is not DynamicCache or cache.offloading:
        raise ValueError(
            f"a patched model needs a plain DynamicCache, not an offloading one or a {type(cache).__name__}"
        )
    state = _state_of(cache)
    if state is None:
        if cache.get_seq_length():
            raise ValueError("this cache was filled by an unpatched model; start from an empty one")
        state = CacheState(new_rows())
        cache.layers[:] = [PatchedLayer(state, index) for index in range(state.rows[0].store.layout.indices[-1] + 1)]
    elif not state.columns and not state.is_reading:
        state.rows = new_rows()
    if state.is_reading:
        raise ValueError("a forward pass on this cache was interrupted; reset it or start from a copy")
    if len(state.rows) != batch_size:
        raise ValueError(
            f"the cache has {len(state.rows)} rows and the input {batch_size}; see batch_repeat_interleave"
        )
    return state


def cache_stats(cache: DynamicCache) -> list[CacheStats]:
    """What each row of a patched model's cache holds."""
    return [row.stats() for row in _rows_of(cache)]


def context_managers(cache: DynamicCache) -> list[dict[int, ContextManager]]:
    """For each row of a patched model's cache as it is now, a manager for each layer that attends, by its index.

    They hold a fork of the row, so truncating one leaves the cache as it is.
    """
    rows = [row.fork() for row in _rows_of(cache)]
    return [{index: row.in_layer(i) for i, index in enumerate(row.store.layout.indices)} for row in rows]


def _rows_of(cache: DynamicCache) -> list[ContextManager]:
    state = _state_of(cache)
    if state is None:
        raise ValueError("this cache has not been used by a model patched with inf_llm")
    return state.rows


def _state_of(cache: DynamicCache) -> CacheState | None:
    layers = getattr(cache, "layers", None)
    return layers[0].state if layers and isinstance(layers[0], PatchedLayer) else None
