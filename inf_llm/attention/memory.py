"""What a context will cost, and whether this machine has that much."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from ..config import AttentionConfig
from ..kernels.attention import Geometry
from .device_cache import DeviceCache
from .pool import index_bits, is_offloaded, keeps_blocks, storage_dtype
from .row_cache import Store, layer_config

_WORTH_CHECKING = 4096  # Tokens. Asking the system at every decoding step would cost more than it saves.


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes of keys, values and index, by where they live. For a model on the CPU, `device` is 0."""

    device: int = 0
    host: int = 0
    disk: int = 0

    @property
    def total(self) -> int:
        return self.device + self.host + self.disk


def estimate(
    layers: Sequence[Geometry],
    config: AttentionConfig,
    lengths: Sequence[int],
    device: torch.device,
    dtype: torch.dtype,
) -> MemoryEstimate:
    """The cache of rows with these lengths."""
    sizes = {"device": 0, "host": 0, "disk": 0}
    near = "host" if device.type == "cpu" else "device"
    for geometry in layers:
        own = layer_config(config, geometry)
        stored, channels = storage_dtype(own, dtype), geometry.kv_heads * geometry.head_dim
        per_token = 2 * (channels * stored.itemsize + (4 * geometry.kv_heads if stored == torch.int8 else 0))
        tokens = sum(length if keeps_blocks(own) else min(length, own.budget + own.block_size) for length in lengths)
        offloaded = is_offloaded(own, device)
        sizes["disk" if own.offload_dir and own.topk else "host" if offloaded else near] += tokens * per_token
        if offloaded:
            sizes[near] += len(lengths) * DeviceCache.frames_needed(own) * own.block_size * per_token
        if bits := index_bits(own, device):
            sizes[near] += tokens * channels * bits // 8 + tokens // own.block_size * channels * 4
        elif own.topk and own.lookup == "paper":
            sizes[near] += tokens // own.block_size * geometry.heads * geometry.head_dim * dtype.itemsize
    return MemoryEstimate(**sizes)


def require_room_for(store: Store, lengths: Sequence[int], device: torch.device, dtype: torch.dtype) -> None:
    """Refuse to read rows of these lengths if their cache cannot fit."""
    if sum(lengths) < _WORTH_CHECKING:
        return
    needed = estimate(store.layers, store.config, lengths, device, dtype)
    idle = sum((pool.pages.capacity - pool.pages_in_use) * pool.page_bytes for pool in store.pools.values())
    if needed.total > idle:
        remedy = f"read fewer than {sum(lengths):,} tokens at once, or set block_dtype=int8 or offload_dir"
        require_room(needed, device, store.config.offload_dir, remedy)


def require_room(needed: MemoryEstimate, device: torch.device, offload_dir: str | None, remedy: str) -> None:
    """Raise MemoryError now, instead of being killed an hour into the read."""
    free = {"RAM": (needed.host, free_host_memory())}
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free["GPU memory"] = needed.device, torch.cuda.mem_get_info(device)[0] + idle
    if offload_dir is not None:
        folder = Path(offload_dir).expanduser().absolute()
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        free[f"space in {offload_dir}"] = needed.disk, shutil.disk_usage(existing).free
    for what, (size, available) in free.items():
        if size > available:
            raise MemoryError(
                f"this needs {size / 2**30:.1f} GiB of {what}, and {available / 2**30:.1f} GiB is free; {remedy}"
            )


def free_host_memory() -> int:
    """Available RAM, within the limits of the container and of the process's address space."""
    process = psutil.Process()
    candidates = [psutil.virtual_memory().available]
    group_limit = Path("/sys/fs/cgroup/memory.max")
    if group_limit.exists() and (limit := group_limit.read_text().strip()).isdigit():
        candidates.append(int(limit) - process.memory_info().rss)
    if hasattr(psutil, "RLIMIT_AS") and (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        candidates.append(address_space - process.memory_info().vms)
    return max(min(candidates), 0)
