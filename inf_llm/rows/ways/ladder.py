"""The one place that decides how a row is read. It goes by the settings and the row's length alone."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace

from ...attention.store import Store
from ...settings.config import AttentionConfig
from ...settings.fitting import default_reread
from ..context_manager import ContextManager
from ..way import Way, Ways
from .exact import Exact
from .lookup import Lookup, LookupInOrder
from .retrieve import Retrieve, RetrieveBeforeLookup

_ENDLESS = sys.maxsize
# The heads lie in about the lower half of the layers, so no row takes longer to read than the longest that is stored.
_INDEXED_TIMES = 2
_READINGS = {
    "index": "indexed, and answered from the passages that are found",
    "skim": "skimmed, and a passage is found only if it shares words with the request",
}


def new_row(store: Store, can_read_again: bool = True) -> ContextManager:
    ways = ways_for(store)
    return ContextManager(store, ways if can_read_again else replace(ways, with_ids=()))


def ways_for(store: Store) -> Ways:
    config = store.config
    if config.type == "origin":
        return Ways((), [Exact(config, range(_ENDLESS))])
    too_long = config.exact_up_to + 1
    in_order = _after_exact(config, [LookupInOrder(config, range(too_long, _ENDLESS))])
    if config.memory in _READINGS:
        return Ways(_after_exact(config, [_retrieving(config, range(too_long, _ENDLESS))]), in_order)
    if config.looks_per_token or config.reread:
        return Ways(_after_exact(config, [*_storing(store), *_beyond_the_limit(store)]), in_order)
    return Ways((), in_order)


def _after_exact(config: AttentionConfig, ways: Sequence[Way]) -> list[Way]:
    first, *others = (way for way in ways if way.lengths)
    return [Exact(config, range(first.lengths.start), first), first, *others]


def _storing(store: Store) -> list[Way]:
    """A prompt gets a view past the trained window or, if the user has asked for views, past the budget.

    Before that it may get one, once most of it is out of sight.
    """
    config = store.config
    too_long = config.exact_up_to + 1
    stop = store.too_long_to_store
    viewed = min(max(too_long, config.viewless_window + 1), stop) if config.reread else stop
    if not config.looks_per_token:
        return [RetrieveBeforeLookup(config, range(viewed, stop))]
    searched = min(max(too_long, 2 * config.budget + 1), viewed) if config.reread else stop
    lookup = Lookup(config, range(too_long, searched), longest=stop - 1, keeps_a_piece=store.reads_pieces)
    return [
        lookup,
        RetrieveBeforeLookup(config, range(searched, viewed), lookup=lookup, is_optional=True),
        RetrieveBeforeLookup(config, range(viewed, stop), lookup=lookup),
    ]


def _beyond_the_limit(store: Store) -> list[Way]:
    """With `memory="auto"`, for a row whose keys and values would pass `memory_limit`."""
    first = store.too_long_to_store
    if first == _ENDLESS:
        return []
    edges = {"index": range(first, _INDEXED_TIMES * first), "skim": range(_INDEXED_TIMES * first, _ENDLESS)}
    return [
        _retrieving(_stepped_down(store.config, memory), lengths, _warning(memory, store.memory_limit))
        for memory, lengths in edges.items()
    ]


def _retrieving(config: AttentionConfig, lengths: range, warning: str | None = None) -> Retrieve:
    return Retrieve(config, lengths, reads_all=config.memory == "index", warning=warning)


def _stepped_down(config: AttentionConfig, memory: str) -> AttentionConfig:
    """A view takes the room of the blocks, unless its size was chosen."""
    sizes = {"block_size": config.block_size, "topk": config.topk, "memory": memory}
    reread = default_reread(sizes) if config.viewless_window else config.reread
    return replace(config, memory=memory, reread=reread, exact_window=0, viewless_window=0)


def _warning(memory: str, limit: int) -> str:
    """It has a place for the row's length."""
    return (
        f"the keys and values of %s tokens would pass memory_limit={limit / 2**30:.2g} (GiB), so the text is "
        f"{_READINGS[memory]}; raise that setting, or set memory to full, index or skim"
    )
