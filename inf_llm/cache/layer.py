"""One layer's pages: its keys and values, what a lookup reads in their place, and what overflows the device."""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from ..kernels.attention import Geometry
from ..kernels.index import CompactKeys, Moments
from ..kernels.inputs import Inputs
from ..kernels.pages import Pages, gather, to_device
from ..settings.config import AttentionConfig
from .allocators import HOST, give_back, in_folder, in_memory
from .footprint import index_bits, is_offloaded, page_bytes, storage_dtype
from .overflow import Overflow

_PAGES_AT_ONCE = 16  # When whole rows are copied in or out, so that an overflow needs few frames.


@dataclass(frozen=True)
class Writes:
    """Token t goes to `places[t]`. The pages `touched` held nothing unless `continued`; those `filled` are now full."""

    places: Tensor
    touched: Sequence[int]
    continued: Collection[int]
    filled: Tensor | None

    @classmethod
    def of(
        cls, rows: Sequence[list[int]], columns: list[int], are_indexed: Sequence[bool], size: int, inputs: Inputs
    ) -> Writes:
        """`rows` has the places of each row's tokens, and `columns` all of them as the pass has them, with padding."""
        indexed = (place for own in compress(rows, are_indexed) for place in own)
        filled = [place // size for place in indexed if place % size == size - 1]
        if inputs.is_padded:
            filled += filled[:1] * (inputs.rows(len(rows)) - len(filled))
        touched = list({place // size: None for place in columns})
        continued = {own[0] // size for own in rows if own and own[0] % size}
        return cls(inputs.add(columns), touched, continued, inputs.add(filled) if filled else None)


class PagedLayer:
    """`place` is its number among its pool's layers."""

    def __init__(
        self, place: int, geometry: Geometry, config: AttentionConfig, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.place = place
        self.geometry = geometry
        self.config = config
        self.device = device
        self.dtype = dtype
        self.page_bytes = sum(page_bytes(geometry, config, device, dtype))
        shape = (geometry.kv_heads, config.block_size, geometry.head_dim)
        bits = index_bits(config, device)
        folder = config.offload_dir if config.retrieves else None
        self._outside = in_folder(folder) if folder else in_memory(HOST, config.pin_memory and device.type == "cuda")
        self.reads_the_host = device == HOST or (config.pin_memory and not folder and device.type == "cuda")
        allocate = self._outside if folder and not is_offloaded(config, device) else in_memory(device)
        self.pages = Pages(shape, storage_dtype(config, dtype), allocate, geometry.is_latent)
        self.index = CompactKeys(shape, bits, in_memory(device)) if bits else None
        self.moments = Moments(shape, in_memory(device))  # It stays empty unless each token looks for itself.
        self._digests: list[Moments | CompactKeys] = [self.moments] if config.looks_per_token else []
        self._digests += [self.index] if self.index else []
        self.overflow: Overflow | None = None
        self.sink_logits: Tensor | None = None  # The model's, for the call at hand.

    @property
    def device_bytes(self) -> int:
        return sum(plane.nbytes for held in (self.pages, *self._digests) for plane in held.planes)

    def shared_with(self, place: int, geometry: Geometry) -> PagedLayer:
        """These pages as a later layer sees them, until the pool changes."""
        twin = copy.copy(self)
        twin.place = place
        twin.geometry = geometry
        return twin

    def resize(self, capacity: int, resident: int | None, in_use: Sequence[slice]) -> None:
        if resident is None:
            self.overflow = None
            self.pages.resize(capacity, in_use)
        else:
            self.overflow = self.overflow or Overflow(self.pages, resident, self.config, self._outside)
            self.overflow.cover(capacity)
            self.overflow.keep_only(resident)
        for digest in self._digests:
            digest.resize(capacity, in_use)

    def give_back(self, slots: slice) -> None:
        if self.overflow:
            self.overflow.give_back(slots)
        for held in self._digests if self.overflow else [*self._digests, self.pages]:
            for plane in held.planes:
                give_back(plane, slots)

    def write(self, writes: Writes, encoded: Sequence[Tensor]) -> None:
        """Store tokens [G, T, ...], as `Pages.encode` gives them, and index the pages that they fill."""
        places = writes.places.to(self.device)
        overflow = self.overflow
        size = self.config.block_size
        if overflow:
            overflow.admit_for_writing(writes.touched, writes.continued)
            places = overflow.locate(places // size) * size + places % size
        self.pages.write(places, encoded)
        if self._digests and writes.filled is not None:
            filled = writes.filled.to(self.device)
            address = self.pages.address(overflow.locate(filled) if overflow else filled)
            keys = self.pages.keys(address, self.dtype)
            for digest in self._digests:
                digest.write(filled, keys)

    def fetch(self, table: Tensor, label: object = None, known: Sequence[Sequence[int]] | None = None) -> Tensor:
        """Where the slots [E, G or 1, P] lie in `pages`, until the next fetch or write.

        A label names the slots. If they are `known` as lists too, the host need not wait for the device.
        """
        table = table.to(self.device)
        return self.overflow.fetch(table, label, known) if self.overflow else table

    def keys(self, slots: Sequence[int]) -> Tensor:
        """The keys in these pages, fp32 [G, P * S, D]."""
        address = self.pages.address(self.fetch(to_device([[slots]], self.device)))
        return self.pages.keys(address[0], torch.float32)

    def export(self, slots: Sequence[int], device: torch.device) -> list[Tensor]:
        """What each plane holds in these pages, [G, P * S, ...]."""
        parts = []
        for start in range(0, len(slots), _PAGES_AT_ONCE):
            address = self.pages.address(self.fetch(to_device([[slots[start : start + _PAGES_AT_ONCE]]], self.device)))
            parts.append([gather(plane, address[0]).to(device) for plane in self.pages.planes])
        return [torch.cat(of_plane, 1) for of_plane in zip(*parts, strict=True)]

    def restore(self, slots: Sequence[int], planes: Sequence[Tensor]) -> None:
        """Fill whole pages with what `export` gave."""
        size = self.config.block_size
        for start in range(0, len(slots), _PAGES_AT_ONCE):
            some = slots[start : start + _PAGES_AT_ONCE]
            places = to_device([slot * size + offset for slot in some for offset in range(size)], self.device)
            tokens = [plane[:, start * size : start * size + len(places)].to(self.device) for plane in planes]
            self.write(Writes(places, some, (), to_device(some, self.device)), tokens)
