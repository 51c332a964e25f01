"""Pages of keys and values, and spans: the runs of pages that one step attends to."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Allocator = Callable[[tuple[int, ...], torch.dtype], Tensor]


@dataclass(frozen=True)
class Span:
    """`length` keys at consecutive positions, from `skip` tokens into the pages that `table` [G, P] names.

    The step's queries belong to the span's last tokens.
    """

    table: Tensor
    skip: int
    length: int


class Planes:
    """Tensors [G, slots, ...] that grow together."""

    def __init__(self, planes: list[Tensor], allocate: Allocator) -> None:
        self.planes = planes
        self._allocate = allocate

    @property
    def capacity(self) -> int:
        return self.planes[0].shape[1]

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes)

    def grow(self, capacity: int) -> None:
        for i, old in enumerate(self.planes):
            self.planes[i] = self._allocate((old.shape[0], capacity, *old.shape[2:]), old.dtype)
            self.planes[i][:, : old.shape[1]] = old


class Pages(Planes):
    """Un-rotated keys and values [G, slots, S, D]. As int8 they come with two more planes: a scale per token."""

    def __init__(self, page_shape: tuple[int, int, int], dtype: torch.dtype, allocate: Allocator) -> None:
        heads, self.page_size, head_dim = page_shape
        planes = [allocate((heads, 0, self.page_size, head_dim), dtype) for _ in "kv"]
        if dtype == torch.int8:
            planes += [allocate((heads, 0, self.page_size, 1), torch.float32) for _ in "kv"]
        super().__init__(planes, allocate)
        self.dtype = dtype

    def encode(self, k: Tensor, v: Tensor) -> list[Tensor]:
        """What each plane holds for these tokens."""
        if self.dtype != torch.int8:
            return [k.to(self.dtype), v.to(self.dtype)]
        scales = [x.abs().amax(-1, keepdim=True).float().clamp_min(1e-12) / 127 for x in (k, v)]
        return [(x / scale).round().to(torch.int8) for x, scale in zip((k, v), scales, strict=True)] + scales

    def as_stored(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """k and v as they would read back."""
        if self.dtype == k.dtype:
            return k, v
        encoded = self.encode(k, v)
        return _decode(encoded[0::2], k.dtype), _decode(encoded[1::2], k.dtype)

    def write(self, slots: list[int] | Tensor, offset: int, encoded: list[Tensor]) -> None:
        """Write tokens [G, L, ...] from `offset` into the first of `slots`, which may differ by head ([G, P])."""
        stop = offset + encoded[0].shape[1]
        if isinstance(slots, list) and len(slots) == 1:
            for plane, tokens in zip(self.planes, encoded, strict=True):
                plane[:, slots[0], offset:stop] = tokens
            return
        device = self.planes[0].device
        table = to_device(slots, device)[None] if isinstance(slots, list) else slots
        places = torch.arange(offset, stop, device=device)
        heads = torch.arange(len(encoded[0]), device=device)[:, None]
        index = heads, table[:, places // self.page_size], places % self.page_size
        for plane, tokens in zip(self.planes, encoded, strict=True):
            plane[index] = tokens.to(device)

    def keys(self, span: Span, dtype: torch.dtype) -> Tensor:
        return _decode([gather(plane, span) for plane in self.planes[0::2]], dtype)

    def values(self, span: Span, dtype: torch.dtype, scratch: Tensor | None = None) -> Tensor:
        values, *scales = self.planes[1::2]
        return _decode([gather(values, span, scratch), *(gather(plane, span) for plane in scales)], dtype)

    def keys_in(self, slots: slice | Tensor, dtype: torch.dtype) -> Tensor:
        """The keys of whole pages, [G, P * S, D]; a view where the slots are a slice."""
        if isinstance(slots, slice):
            return _decode([plane[:, slots].flatten(1, 2) for plane in self.planes[0::2]], dtype)
        return self.keys(Span(slots.expand(len(self.planes[0]), -1), 0, len(slots) * self.page_size), dtype)


def gather(plane: Tensor, span: Span, scratch: Tensor | None = None) -> Tensor:
    """A copy of the span's tokens, [G, T, ...], or [B, G, T, ...] for stacked tables. `scratch` has its pages' size."""
    heads, capacity, page_size, width = plane.shape
    first_slots = torch.arange(heads, device=plane.device)[:, None] * capacity
    out = None if scratch is None else scratch.view(-1, page_size, width)
    pages = torch.index_select(plane.flatten(0, 1), 0, (span.table + first_slots).flatten(), out=out)
    return pages.view(*span.table.shape[:-1], -1, width)[..., span.skip : span.skip + span.length, :]


def to_device(numbers: list[int] | list[list[int]], device: torch.device) -> Tensor:
    """Integers as a tensor, without waiting for the device."""
    return torch.tensor(numbers, dtype=torch.long, device="cpu").to(device, non_blocking=device.type == "cuda")


def _decode(planes: list[Tensor], dtype: torch.dtype) -> Tensor:
    return (planes[0] * planes[1] if len(planes) == 2 else planes[0]).to(dtype)
