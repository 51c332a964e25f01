"""The memory that a batch's rows and their forks share."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import torch

from ..cache.allocators import HOST
from ..cache.footprint import Footprint, footprint, require_room
from ..cache.pool import Pool
from ..config import MAX_TOKENS, TEXT_BYTES, AttentionConfig, max_kv_heads
from ..kernels.attention import Geometry
from ..kernels.ranks import ALONE, Ranks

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

    def require_made_by(self, model_id: int, config: AttentionConfig) -> None:
        if (self.layout.model_id, self.config) != (model_id, config):
            raise ValueError("this cache was filled by another model, or under other patch_hf settings")

    def footprint(self, lengths: Sequence[int]) -> Footprint:
        devices = self.layout.devices
        layers = ((layer, pool.config, devices[i]) for pool in self.pools for i, layer in pool.geometries.items())
        sizes = Counter(footprint(layers, self.layout.dtype, lengths))
        for shape, device in self.layout.recurrent.values():
            sizes[device] += len(lengths) * CHECKPOINTS * 4 * shape.numel()
        sizes[HOST] += sum(filter(self.config.has_view, lengths)) * TEXT_BYTES
        if self.config.memory == "index":  # As many heads as calibration may choose.
            head_dim = next(iter(self.pools[self.main_kind].geometries.values())).head_dim
            sizes[HOST] += sum(lengths) * max_kv_heads(head_dim) * (head_dim + 2)
        return sizes

    def require_room(self, lengths: Sequence[int]) -> None:
        """Refuse to read rows of these lengths if their cache cannot fit."""
        if self.config.reread and max(lengths, default=0) > MAX_TOKENS:
            raise ValueError(f"a prompt has {max(lengths):,} tokens, and the limit is {MAX_TOKENS:,}")
        if sum(lengths) < _WORTH_CHECKING:
            return
        remedy = f"read fewer than {sum(lengths):,} tokens at once"
        if self.config.memory == "full":
            remedy += ", or set memory=skim, memory=index, block_dtype=int8 or offload_dir"
        try:
            require_room(self._still_needed(lengths), remedy)
        except MemoryError:
            self.layout.ranks.any(True)
            raise
        if self.layout.ranks.any(False):  # This rank would wait for that one for ever.
            raise MemoryError(f"another rank has too little memory; {remedy}")

    def _still_needed(self, lengths: Sequence[int]) -> Footprint:
        """On a GPU, free slots are memory that we already hold."""
        needed = Counter(self.footprint(lengths))
        for pool in self.pools:
            for layer in pool.layers.values():
                if layer.device.type == "cuda" and layer.overflow is None:
                    needed[layer.device] -= len(pool.slots.free) * layer.page_bytes
        return needed
