"""One row's ContextManagers, one for each layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ..config import AttentionConfig
from ..kernels.attention import Geometry
from .context_manager import ContextManager
from .pool import Pool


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


def layer_config(config: AttentionConfig, geometry: Geometry) -> AttentionConfig:
    """A layer that slides by design keeps its own window, with no sinks and no retrieval."""
    if geometry.window is None:
        return config
    return replace(config, type="stream-llm", n_init=0, n_local=geometry.window, topk=0)


class Store:
    """The pools of all layers. Each is made at first use, when its device and dtype are known."""

    def __init__(self, layers: Sequence[Geometry], config: AttentionConfig, maker: int = 0) -> None:
        self.maker = maker  # Tells the model whose keys these are from any other.
        self.layers = layers
        self.config = config
        self.pools: dict[int, Pool] = {}

    def require_like(self, other: Store) -> None:
        if (self.maker, self.config) != (other.maker, other.config):
            raise ValueError("this cache was filled by another model, or under other patch_hf settings")

    def pool(self, layer: int, device: torch.device, dtype: torch.dtype) -> Pool:
        if layer not in self.pools:
            geometry = self.layers[layer]
            self.pools.setdefault(layer, Pool(geometry, layer_config(self.config, geometry), device, dtype))
        pool = self.pools[layer]
        if (pool.device, pool.dtype) != (device, dtype):
            raise ValueError(f"this cache holds {pool.dtype} on {pool.device}, but the model gives {dtype} on {device}")
        return pool


class RowCache:
    """Rows that share a `store` can run in one batch."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.managers: dict[int, ContextManager] = {}

    def manager(self, layer: int, device: torch.device, dtype: torch.dtype) -> ContextManager:
        pool = self.store.pool(layer, device, dtype)
        if layer not in self.managers:
            self.managers[layer] = ContextManager(pool, layer)
        return self.managers[layer]

    @property
    def num_tokens(self) -> int:
        return self.managers[0].num_tokens if self.managers else 0

    def stats(self) -> CacheStats:
        managers = self.managers.values()
        return CacheStats(
            tokens=self.num_tokens,
            blocks_stored=max((manager.num_blocks for manager in managers), default=0),
            blocks_retrieved=max((manager.num_retrieved for manager in managers), default=0),
            bytes=sum(manager.nbytes for manager in managers),
        )

    def fork(self) -> RowCache:
        twin = RowCache(self.store)
        twin.managers = {layer: manager.fork() for layer, manager in self.managers.items()}
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> RowCache:
        return self.fork()

    def can_truncate(self, length: int) -> bool:
        return all(manager.can_truncate(length) for manager in self.managers.values())

    def truncate(self, length: int) -> None:
        if not self.can_truncate(length):
            raise ValueError(f"cannot truncate these {self.num_tokens} tokens to {length}; read them again instead")
        for manager in self.managers.values():
            manager.truncate(length)
