"""Where a cache lives, what it costs, and whether this machine has that much."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from ..kernels.attention import Geometry
from ..settings.config import AttentionConfig
from ..system.machine import device_memory, free_disk_space, free_host_memory
from .allocators import HOST

Footprint = Mapping[torch.device | str, int]  # Bytes by device, or by folder.
GiveUp = Callable[[int], bool]  # Frees so many bytes of what caches keep, if they have that many.

_MOST_ACTIVATIONS = 2 * 2**30  # A chunk of an 8B model has under 1 GiB, with the copy of 128K keys that SDPA is given.


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes of keys, values and index, by where they live. For a model on the CPU, `device` is 0."""

    device: int = 0
    host: int = 0
    disk: int = 0

    @classmethod
    def of(cls, sizes: Footprint) -> MemoryEstimate:
        host = sizes.get(HOST, 0)
        disk = sum(size for where, size in sizes.items() if isinstance(where, str))
        return cls(sum(sizes.values()) - host - disk, host, disk)

    @property
    def total(self) -> int:
        return self.device + self.host + self.disk


def is_offloaded(config: AttentionConfig, device: torch.device) -> bool:
    """Whether all pages live outside the device. Only retrieval leaves most pages unread."""
    return config.retrieves and bool(config.offload or (config.offload_dir is not None and device.type != "cpu"))


def may_overflow(config: AttentionConfig, device: torch.device) -> bool:
    """Whether pages stay on the device while they fit, and go to the host after that."""
    return config.retrieves and config.offload is None and config.offload_dir is None and device.type == "cuda"


def index_bits(config: AttentionConfig, device: torch.device) -> int:
    """Of the keys that give a block its mass; 0 for the stored ones. It must not depend on what fits the device."""
    if not config.looks_per_token:
        return 0
    if is_offloaded(config, device) or may_overflow(config, device):
        return config.index_bits or 4
    if config.index_bits is not None:
        return config.index_bits
    return 0 if config.offload_dir is None else 4


def storage_dtype(config: AttentionConfig, dtype: torch.dtype) -> torch.dtype:
    return dtype if config.block_dtype is None else getattr(torch, config.block_dtype)


def frames_needed(config: AttentionConfig, rows: int = 1) -> int:
    """For the cached blocks, and for each row's sinks, window and step, each of which may straddle a page."""
    cached = 2 * config.topk if config.max_cached_block is None else max(config.max_cached_block, config.topk)
    nearby = (config.n_init + config.n_local + config.exc_block_size) // config.block_size + 4
    return cached + nearby + (rows - 1) * max(nearby, config.topk)


def page_bytes(layer: Geometry, config: AttentionConfig, device: torch.device, dtype: torch.dtype) -> tuple[int, int]:
    """Of keys and values, and of what lookups read in their place."""
    if layer.owner is not None:
        return 0, 0
    stored = storage_dtype(config, dtype)
    channels = layer.kv_heads * layer.head_dim
    per_token = channels * stored.itemsize
    if stored == torch.int8:
        per_token += 4 * layer.kv_heads  # Their scales.
    if not layer.is_latent:
        per_token *= 2  # Values too.
    bits = index_bits(config, device)
    index = channels * (config.block_size * bits // 8 + 4) if bits else 0
    moments = 4 * channels if config.looks_per_token else 0
    return config.block_size * per_token, index + moments


def footprint(
    layers: Iterable[tuple[Geometry, AttentionConfig, torch.device]],
    dtype: torch.dtype,
    lengths: Sequence[int],
    spare: int = 0,
) -> Footprint:
    """The cache of rows with these lengths, and of `spare` tokens more in every layer."""
    sizes: Counter[torch.device | str] = Counter()
    movable: Counter[torch.device] = Counter()
    frames: Counter[torch.device] = Counter()  # They stay on the device, whatever moves.
    for geometry, config, device in layers:
        stored, index = page_bytes(geometry, config, device, dtype)
        size = config.block_size
        tokens = spare + sum(_held(length, config) for length in lengths)
        home = HOST if is_offloaded(config, device) else device
        sizes[config.offload_dir if config.offload_dir and config.retrieves else home] += tokens * stored // size
        sizes[device] += tokens * index // size
        framed = min(sum(-(-length // size) for length in lengths), frames_needed(config, len(lengths))) * stored
        if is_offloaded(config, device):
            sizes[device] += framed
        if may_overflow(config, device):
            movable[device] += tokens * stored // size
            frames[device] += framed
        if config.topk and config.lookup == "paper":
            sizes[device] += tokens // size * geometry.heads * geometry.head_dim * dtype.itemsize
    for device, size in movable.items():
        if (excess := sizes[device] - device_room(device)) > 0:
            moved = min(size, excess + frames[device])
            sizes.update({device: frames[device] - moved, HOST: moved})
    return sizes


def _held(length: int, config: AttentionConfig) -> int:
    """The tokens that a row's body has in one layer."""
    return length if config.keeps_blocks else min(length, config.exact_up_to + config.reread)


def device_room(device: torch.device) -> int:
    """The bytes that pages may still take, before they overflow."""
    free, total = device_memory(device)
    return free - kept_clear(total)


def kept_clear(total: int) -> int:
    """Of a GPU's memory, for activations, lookups and the copy that a layer's pages need to grow."""
    return total // 8


def admitted_on(device: torch.device) -> int:
    """The most that a cache may take of a GPU when it has nowhere else to go. Activations still have room."""
    free, total = device_memory(device)
    return max(free - min(total // 16, _MOST_ACTIVATIONS), 0)


def require_room(needed: Callable[[], Footprint], remedy: str, give_up: GiveUp | None = None) -> None:
    """Raise MemoryError now, instead of being killed an hour into the read. Caches first `give_up` what they can."""
    for where in needed():
        while (size := needed()[where]) > (free := _free(where)):
            if isinstance(where, str) or not (give_up and give_up(size - free)):
                raise MemoryError(
                    f"this needs {size / 2**30:.1f} GiB of {_name(where)}, and {free / 2**30:.1f} GiB is free; {remedy}"
                )


def _free(where: torch.device | str) -> int:
    if isinstance(where, str):
        return free_disk_space(where)
    return admitted_on(where) if where.type == "cuda" else free_host_memory()


def _name(where: torch.device | str) -> str:
    if isinstance(where, str):
        return f"space in {where}"
    return f"GPU memory on {where}" if where.type == "cuda" else "RAM"
