"""The memory that a batch's rows and their forks share."""

from __future__ import annotations

import functools
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NoReturn

import torch

from ..cache.allocators import HOST
from ..cache.footprint import Footprint, admitted_on, footprint, kept_clear, page_bytes
from ..cache.pool import Pool
from ..kernels.attention import Geometry
from ..kernels.ranks import ALONE, Ranks
from ..settings.config import AttentionConfig
from ..system.machine import device_memory, total_host_memory

CHECKPOINTS = 3  # Of a recurrent state, the latest included.
_HOST_SHARE = 4  # One part in this many of the machine's memory, by default. The rest is for weights and other rows.


@dataclass(frozen=True)
class Layout:
    """A model as its cache sees it. `model_id` tells the model whose keys these are from any other.

    `layers` and `devices` cover the layers that attend, which have these `indices` among the model's. `recurrent` has
    the shape and place of each state of the others. A row may have at most `limit` tokens. The `ranks` run each pass
    together. The weights take `weight_bytes` of the GPUs.
    """

    model_id: int
    layers: Sequence[Geometry]
    devices: Sequence[torch.device]
    dtype: torch.dtype
    indices: Sequence[int]
    recurrent: Mapping[str, tuple[torch.Size, torch.device]]
    needs_positions: bool = False
    limit: int | None = None
    ranks: Ranks = ALONE
    weight_bytes: int = 0

    @property
    def last_to_store(self) -> int:
        """The number of the last layer that has keys of its own."""
        return max(number for number, layer in enumerate(self.layers) if layer.owner is None)


class Store:
    """A pool for each kind of layer. A layer that slides by design keeps its window, with no sinks and no retrieval."""

    def __init__(self, layout: Layout, config: AttentionConfig, kept: bool = True) -> None:
        self.layout = layout
        self.config = config
        self.is_kept = kept
        kinds: defaultdict[tuple[int | None, int], dict[int, Geometry]] = defaultdict(dict)
        for number, geometry in enumerate(layout.layers):
            kinds[geometry.window, geometry.kv_heads][number] = geometry
        self.pools = []
        for (window, _), layers in kinds.items():
            # These few sinks lie outside the window. They only make the pools' pages start at the same tokens.
            sliding = replace(
                config, type="stream-llm", n_init=config.n_init % config.block_size, topk=0, exact_window=0
            )
            own = config if window is None else replace(sliding, n_local=window)
            self.pools.append(Pool(layers, own, layout.devices, layout.dtype, kept))
        self.kind_of = {number: kind for kind, pool in enumerate(self.pools) for number in pool.geometries}
        self.main_kind = next((kind for kind, (window, _) in enumerate(kinds) if window is None), 0)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an inf_llm cache cannot be pickled; use GreedySearch's prefill, save_context and load_context")

    @property
    def wants_graphs(self) -> bool:
        return self.pools[0].wants_graphs

    @property
    def reads_pieces(self) -> bool:
        """A recurrent state depends on all that came before, so such a model reads in order."""
        return self.config.looks_per_token and not self.layout.recurrent

    def expecting(self, tokens: int) -> AbstractContextManager[None]:
        """Make room at once for so many more tokens of a row, and for its last piece, its view and its reply."""
        pages = (tokens + 2 * self.config.reach) // self.config.block_size
        return self.pools[self.main_kind].expecting(pages if self.pools[self.main_kind].config.keeps_blocks else 0)

    def require_made_by(self, model_id: int, config: AttentionConfig) -> None:
        if (self.layout.model_id, self.config) != (model_id, config):
            raise ValueError("this cache was filled by another model, or under other patch_hf settings")

    @functools.cached_property
    def bytes_per_token(self) -> float:
        """Of the pages that grow with a row."""
        layout = self.layout
        sizes = (
            sum(page_bytes(layer, pool.config, layout.devices[number], layout.dtype))
            for pool in self.pools
            if pool.config.keeps_blocks
            for number, layer in pool.geometries.items()
        )
        return sum(sizes) / self.config.block_size

    @functools.cached_property
    def memory_limit(self) -> int:
        """In bytes, for one row. The default goes by what the machine has, and never by what is free just now.

        On GPUs it is what they hold beside the weights, since a row that mostly overflows is slow.
        """
        if self.config.memory_limit is not None:
            return int(self.config.memory_limit * 2**30)
        devices = set(self.layout.devices)
        cards = [device_memory(device)[1] for device in devices if device.type == "cuda"]
        on_cards = max(sum(total - kept_clear(total) for total in cards) - self.layout.weight_bytes, 0)
        uses_the_host = len(cards) < len(devices) or self.config.offload or not on_cards
        return on_cards + (total_host_memory() // _HOST_SHARE if uses_the_host else 0)

    @functools.cached_property
    def too_long_to_store(self) -> int:
        """The length at which a row would pass that limit. What fits the budget takes no more than a view would."""
        config = self.config
        if config.memory != "auto":
            return sys.maxsize
        return max(int(self.memory_limit / max(self.bytes_per_token, 1)), config.budget + config.block_size + 1)

    @property
    def head_dim(self) -> int:
        return next(iter(self.pools[self.main_kind].geometries.values())).head_dim

    def footprint(self, config: AttentionConfig, lengths: Sequence[int], spare: int = 0) -> Footprint:
        """Of rows with these lengths, if they are read under that `config`, and of `spare` tokens more."""
        layers = (
            (layer, config if pool.config is self.config else pool.config, self.layout.devices[i])
            for pool in self.pools
            for i, layer in pool.geometries.items()
        )
        sizes = Counter(footprint(layers, self.layout.dtype, lengths, spare))
        for shape, device in self.layout.recurrent.values():
            sizes[device] += len(lengths) * CHECKPOINTS * 4 * shape.numel()
        return sizes

    def still_needed(self, sizes: Footprint) -> Footprint:
        """On a GPU, free slots are memory that we already hold, and other rows' pages can make way for an index."""
        needed = Counter(sizes)
        for pool in self.pools:
            for layer in pool.layers.values():
                if layer.device.type == "cuda" and layer.overflow is None:
                    needed[layer.device] -= len(pool.slots.free) * layer.page_bytes
        for device in {device for device in self.layout.devices if device.type == "cuda" and needed[device] > 0}:
            movable = sum(pool.movable_bytes(device) for pool in self.pools)
            moved = min(max(needed[device] - admitted_on(device), 0), movable)
            needed.update({device: -moved, HOST: moved})
        return needed
