"""The tensors that a pass takes from the host."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .pages import Spans, to_device

Buffers = dict[tuple[int, torch.Size, torch.dtype], Tensor]


class Gaps(NamedTuple):
    """For each span, as `Spans` has them. `reach` must not depend on the extents."""

    fronts: Sequence[int]
    widths: Sequence[int]
    reach: int


class Inputs:
    """With `buffers`, sizes are rounded up, rows to at least `least_rows`, and every tensor keeps its address.

    Two passes with equal `keys` then run the same operators on the same memory, so one can be replayed for the other.
    """

    def __init__(self, device: torch.device, buffers: Buffers | None = None, least_rows: int = 1) -> None:
        self.device = device
        self.is_padded = buffers is not None
        self.keys: list[object] = []
        self._buffers = buffers
        self._least_rows = least_rows
        self._spans: list[Spans] = []

    def add(self, numbers: Sequence[object] | Tensor) -> Tensor:
        x = to_device(numbers, self.device)
        if self._buffers is None:
            return x
        key = (len(self.keys), x.shape, x.dtype)
        self.keys.append(key)
        if key not in self._buffers:
            self._buffers[key] = torch.empty_like(x, memory_format=torch.contiguous_format)
        return self._buffers[key].copy_(x)

    def rows(self, count: int) -> int:
        return 1 << (max(count, self._least_rows) - 1).bit_length() if self.is_padded else count

    def width(self, count: int, multiple: int) -> int:
        return count + -count % multiple if self.is_padded else count

    def table(self, slots: Sequence[list[int]]) -> Tensor:
        """[E, 1, P], filled up with slot 0. It is not yet an input."""
        width = self.width(max(map(len, slots)), 16)
        return to_device([row + [0] * (width - len(row)) for row in slots], self.device)[:, None]

    def spans(
        self,
        sizes: list[int],
        lengths: list[int],
        skip: int,
        room: int,
        gaps: Gaps | None = None,
        may_differ: bool = False,
    ) -> Spans:
        """Their table has `room` for so many keys."""
        fronts, widths = gaps[:2] if gaps else ([0] * len(sizes),) * 2
        extents = self.add(list(zip(accumulate(sizes, initial=0), sizes, lengths, fronts, widths, strict=False)))
        bounds = [room] * len(sizes) if self.is_padded else lengths
        self._spans.append(Spans(sizes, bounds, skip, extents, self.is_padded, gaps.reach if gaps else 0, may_differ))
        return self._spans[-1]

    def forget_results(self) -> None:
        """After a recording that failed: the tensors that it left for later layers were never computed."""
        for spans in self._spans:
            spans.memo.clear()
