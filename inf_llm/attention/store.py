"""The memory that a batch's rows and their forks share."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NoReturn

import torch

from ..cache.allocators import HOST
from ..cache.footprint import Footprint, GiveUp, footprint, page_bytes, require_room
from ..cache.pool import Pool
from ..config import MAX_TOKENS, TEXT_BYTES, AttentionConfig, max_kv_heads
from ..kernels.attention import Geometry
from ..kernels.ranks import ALONE, Ranks
from .depth import Depths

CHECKPOINTS = 3  # Of a recurrent state, the latest included.
_WORTH_CHECKING = 4096  # Tokens. Asking the system at every decoding step would cost more than it saves.


@dataclass(frozen=True)
class Layout:
    """A model as its cache sees it. `model_id` tells the model whose keys these are from any other.

    `layers` and `devices` cover the layers that attend, which have these `indices` among the model's. `recurrent` has
    the shape and place of each state of the others. A row may have at most `limit` tokens. The `ranks` run each pass
    together.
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
    def depths(self) -> Depths:
        return Depths.of(self.config, self.bytes_per_token, self.layout.devices)

    def footprint(self, additions: Sequence[range], may_step_down: bool = True) -> Footprint:
        """Of these tokens of some rows."""
        sizes: Counter[torch.device | str] = Counter()
        by_config: defaultdict[AttentionConfig, list[int]] = defaultdict(list)
        for tokens in additions:
            by_config[self.depths.at(tokens.stop)[0] if may_step_down else self.config].append(len(tokens))
        for config, lengths in by_config.items():
            sizes.update(self._footprint(config, lengths))
        return sizes

    def _footprint(self, config: AttentionConfig, lengths: Sequence[int]) -> Footprint:
        devices = self.layout.devices
        layers = (
            (layer, config if pool.config is self.config else pool.config, devices[i])
            for pool in self.pools
            for i, layer in pool.geometries.items()
        )
        in_pieces = sum(not config.fits(length) for length in lengths) if self.reads_pieces and config.retrieves else 0
        # A row keeps the short prompt of its last piece.
        sizes = Counter(footprint(layers, self.layout.dtype, lengths, in_pieces * config.piece_room))
        for shape, device in self.layout.recurrent.values():
            sizes[device] += len(lengths) * CHECKPOINTS * 4 * shape.numel()
        sizes[HOST] += sum(filter(config.has_view, lengths)) * TEXT_BYTES
        if config.memory == "index":  # As many heads as calibration may choose.
            head_dim = next(iter(self.pools[self.main_kind].geometries.values())).head_dim
            sizes[HOST] += sum(lengths) * max_kv_heads(head_dim) * (head_dim + 2)
        return sizes

    def require_room(
        self, additions: Sequence[range], may_step_down: bool = True, give_up: GiveUp | None = None
    ) -> None:
        """Refuse to read these tokens of some rows if their cache cannot fit."""
        longest = max((tokens.stop for tokens in additions), default=0)
        if self.config.reread and longest > MAX_TOKENS:
            raise ValueError(f"a prompt has {longest:,} tokens, and the limit is {MAX_TOKENS:,}")
        if (count := sum(map(len, additions))) < _WORTH_CHECKING:
            return
        remedy = f"read fewer than {count:,} tokens at once"
        if self.config.memory == "auto" and may_step_down:
            remedy += ", lower memory_limit, or set block_dtype=int8 or offload_dir"
        elif self.config.memory == "full":
            remedy += ", or set memory=auto, block_dtype=int8 or offload_dir"
        try:
            require_room(lambda: self._still_needed(self.footprint(additions, may_step_down)), remedy, give_up)
        except MemoryError:
            self.layout.ranks.any(True)
            raise
        if self.layout.ranks.any(False):  # This rank would wait for that one for ever.
            raise MemoryError(f"another rank has too little memory; {remedy}")

    def _still_needed(self, sizes: Footprint) -> Footprint:
        """On a GPU, free slots are memory that we already hold."""
        needed = Counter(sizes)
        for pool in self.pools:
            for layer in pool.layers.values():
                if layer.device.type == "cuda" and layer.overflow is None:
                    needed[layer.device] -= len(pool.slots.free) * layer.page_bytes
        return needed
