"""The memory that a row keeps alive, part by part, so that what its forks share can be counted once."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator

from torch import Tensor

from ..attention.kv_cache import KVCache
from ..search.index import TextIndex
from .context_manager import ContextManager

_HEAP_SLACK = 1.6  # Unlike pages, objects that come and go leave holes which the system does not get back.
_COUNTED_PAGE = 250  # Bytes that it takes to count one.


def holdings_of(history: ContextManager) -> dict[Hashable, int]:
    """Bytes, by keys that are equal only for the same memory, for as long as the row lives and does not change."""
    parts = [part for cache in history.caches for part in _of_a_cache(cache)]
    on_the_heap = [*_of_an_index(history.index), (id(history), 4 * history.num_tokens)]
    return dict(parts) | {part: int(_HEAP_SLACK * size) for part, size in on_the_heap}


def _of_a_cache(cache: KVCache) -> Iterator[tuple[Hashable, int]]:
    for kind, state in enumerate(cache.paged):
        slots = state.table.slots
        page = sum(layer.page_bytes for layer in state.table.pool.layers.values())
        yield from (((kind, slot), page) for slot in slots)
        yield id(state), state.nbytes - len(slots) * page + len(slots) * _COUNTED_PAGE
    if cache.recurrent:
        yield id(cache.recurrent), cache.recurrent.nbytes


def _of_an_index(index: TextIndex) -> Iterator[tuple[Hashable, int]]:
    yield id(index.text), sys.getsizeof(index.text)
    yield id(index.edges), sys.getsizeof(index.edges)
    for segment in (*index.known.segments, *index.words.segments):
        yield id(segment), segment.terms.nbytes + segment.blocks.nbytes
    yield from (_of_a_tensor(tensor) for part in (*index.keys.parts, *index.samples.values()) for tensor in part)


def _of_a_tensor(tensor: Tensor) -> tuple[Hashable, int]:
    storage = tensor.untyped_storage()
    return ("storage", storage.data_ptr()), storage.nbytes()
