"""One layer's store of pages, shared by the rows of a batch and by their forks."""

from __future__ import annotations

import heapq
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from ..config import AttentionConfig
from ..kernels.attention import Geometry
from ..kernels.index import KeyIndex
from ..kernels.pages import Pages, Span, gather, to_device
from .allocators import in_folder, in_memory
from .device_cache import DeviceCache

_HOST = torch.device("cpu")


class Page:
    """A claim on one slot of a pool. The slot is free again when the last page table lets go of it."""

    __slots__ = ("_free", "slot")

    def __init__(self, free: list[int]) -> None:
        self.slot = heapq.heappop(free)  # The lowest, so that a long row's pages tend to be adjacent.
        self._free = free

    def __del__(self, release: object = heapq.heappush) -> None:  # Bound early: modules are gone at exit.
        release(self._free, self.slot)  # type: ignore[operator]


def keeps_blocks(config: AttentionConfig) -> bool:
    return config.type == "origin" or config.topk > 0


def is_offloaded(config: AttentionConfig, device: torch.device) -> bool:
    """Whether pages live on the host behind a device cache. Only retrieval leaves most pages unread."""
    if config.topk == 0:
        return False
    if config.offload_dir is not None and device.type != "cpu":
        return True
    return device.type == "cuda" if config.offload is None else config.offload


def index_bits(config: AttentionConfig, device: torch.device) -> int:
    """The width of the keys that lookups scan; 0 where they scan the stored keys themselves."""
    if config.topk == 0 or config.lookup != "mass":
        return 0
    if is_offloaded(config, device):
        return config.index_bits or 4
    if config.index_bits is None:
        return 4 if config.offload_dir is not None else 0
    return config.index_bits


def storage_dtype(config: AttentionConfig, dtype: torch.dtype) -> torch.dtype:
    return dtype if config.block_dtype is None else getattr(torch, config.block_dtype)


class Pool:
    """Hold `lock` while reading or writing: forks of one cache may run in different threads."""

    def __init__(self, geometry: Geometry, config: AttentionConfig, device: torch.device, dtype: torch.dtype) -> None:
        self.geometry = geometry
        self.config = config
        self.device = device
        self.dtype = dtype
        self.lock = threading.RLock()
        self._free: list[int] = []

        shape, stored = (geometry.kv_heads, config.block_size, geometry.head_dim), storage_dtype(config, dtype)
        offloaded = is_offloaded(config, device)
        if config.offload_dir is not None and config.topk > 0:
            allocate = in_folder(config.offload_dir)
        else:
            allocate = in_memory(_HOST, config.pin_memory and device.type == "cuda") if offloaded else in_memory(device)
        self.pages = Pages(shape, stored, allocate)
        self.cache = DeviceCache(self.pages, Pages(shape, stored, in_memory(device)), config) if offloaded else None
        bits = index_bits(config, device)
        self.index = KeyIndex(shape, bits, in_memory(device)) if bits else None

    @property
    def pages_in_use(self) -> int:
        return self.pages.capacity - len(self._free)

    @property
    def page_bytes(self) -> int:
        """Keys, values and index of one page."""
        return (self.pages.nbytes + (self.index.nbytes if self.index else 0)) // max(self.pages.capacity, 1)

    def reserve(self, count: int) -> None:
        """Make room for `count` more pages. Growth by an eighth keeps both copying and slack small."""
        if count <= len(self._free):
            return
        old = self.pages.capacity
        capacity = max(self.pages_in_use + count, old + old // 8) + 8
        if self.cache:
            self.cache.flush()  # Copies to the old pages may still be under way.
        self.pages.grow(capacity)
        if self.index:
            self.index.grow(capacity)
        self._free.extend(range(old, capacity))  # Larger than all others, so the heap stays a heap.

    def allocate(self, count: int) -> list[Page]:
        self.reserve(count)
        return [Page(self._free) for _ in range(count)]

    def write(self, pages: Sequence[Page], offset: int, encoded: list[Tensor]) -> None:
        """Write tokens from `offset` into the first page onwards, and index the pages that this fills."""
        slots = [page.slot for page in pages]
        (self.cache or self.pages).write(slots, offset, encoded)
        full = (offset + encoded[0].shape[1]) // self.config.block_size
        if self.index and full:
            span = self._whole(slots[:full])
            source, span = (self.cache.frames, self.cache.locate(span)) if self.cache else (self.pages, span)
            self.index.write(to_device(slots[:full], self.device), source.keys(span, self.dtype))

    def read(self, pages: Sequence[Page]) -> list[Tensor]:
        """What each plane holds in these pages, [G, P * S, ...]."""
        source, (span,) = self.fetch([self._whole([page.slot for page in pages])])
        return [gather(plane, span) for plane in source.planes]

    def fetch(self, spans: Sequence[Span]) -> tuple[Pages, Sequence[Span]]:
        """Pages on the device, and where the spans lie in them; valid until the next fetch or write."""
        return (self.cache.frames, self.cache.fetch(spans)) if self.cache else (self.pages, spans)

    def _whole(self, slots: list[int]) -> Span:
        table = to_device(slots, self.device).expand(self.geometry.kv_heads, -1)
        return Span(table, 0, len(slots) * self.config.block_size)
