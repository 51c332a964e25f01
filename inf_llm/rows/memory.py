"""What rows will take of the machine's memory, by the ways in which they will be read."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch

from ..attention.store import Store
from ..cache.allocators import HOST
from ..cache.footprint import Footprint, GiveUp, require_room
from ..settings.limits import MAX_TOKENS
from .way import Way, Ways

_STRIDE = 256  # Tokens. Asking the system at every decoding step would cost more than it saves.


def footprint_of(store: Store, ways: Ways, additions: Sequence[range], has_ids: bool = True) -> Footprint:
    """Of these tokens of some rows."""
    by_way: defaultdict[Way, list[int]] = defaultdict(list)
    for tokens in additions:
        by_way[ways.at(tokens.stop, has_ids)].append(len(tokens))
    sizes: Counter[torch.device | str] = Counter()
    for way, lengths in by_way.items():
        sizes.update(store.footprint(way.config, lengths, len(lengths) * way.spare_tokens))
        sizes[HOST] += sum(lengths) * way.index_bytes(store.head_dim)
    return sizes


def require_room_for(
    store: Store, ways: Ways, additions: Sequence[range], has_ids: bool = True, give_up: GiveUp | None = None
) -> None:
    """Refuse to read these tokens of some rows if their cache cannot fit."""
    longest = max((tokens.stop for tokens in additions), default=0)
    if longest > MAX_TOKENS and ways.at(longest).searches:
        raise ValueError(f"a prompt has {longest:,} tokens, and the limit is {MAX_TOKENS:,}")
    if (count := sum(map(len, additions))) < _STRIDE:
        return
    remedy = f"read fewer than {count:,} tokens at once{_other_remedies(store, has_ids)}"
    _require(store, footprint_of(store, ways, additions, has_ids), remedy, give_up)


def require_room_to_grow(store: Store, ways: Ways, lengths: Sequence[int], give_up: GiveUp | None) -> None:
    """Before a decoding step of rows with these `lengths`. Now and then it makes sure of room for many more."""
    if any(length % _STRIDE == 0 for length in lengths):
        additions = [range(length, length + 2 * _STRIDE) for length in lengths]
        _require(store, footprint_of(store, ways, additions), "let fewer or shorter replies run at once", give_up)


def _require(store: Store, sizes: Footprint, remedy: str, give_up: GiveUp | None) -> None:
    try:
        require_room(lambda: store.still_needed(sizes), remedy, give_up)
    except MemoryError:
        store.layout.ranks.any(True)
        raise
    if store.layout.ranks.any(False):  # This rank would wait for that one for ever.
        raise MemoryError(f"another rank has too little memory; {remedy}")


def _other_remedies(store: Store, has_ids: bool) -> str:
    if store.config.memory == "auto" and has_ids:
        return ", lower memory_limit, or set block_dtype=int8 or offload_dir"
    return ", or set memory=auto, block_dtype=int8 or offload_dir" if store.config.memory == "full" else ""
