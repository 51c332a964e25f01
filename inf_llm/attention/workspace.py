"""Decoding on the torch path: every row's view side by side, already rotated."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.attention import attend
from ..kernels.pages import Span, to_device
from .context_manager import ContextManager, View

_HEADROOM = 128


class Workspace:
    """Between lookups a token costs one write here, and all rows meet in one attention call.

    It only saves work: a row whose view has changed is gathered again from its pages. The price is a second
    copy of each row's view; gathering the values for every token instead would halve that, and slow a batch by a sixth.
    """

    def __init__(self) -> None:
        self._keys = self._values = torch.empty(0, 0, 0, 0)  # [B, G, capacity, D]
        self._held: list[tuple[View | None, int]] = []

    def __deepcopy__(self, memo: dict[int, object]) -> Workspace:
        return Workspace()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rows: Sequence[ContextManager], spans: Sequence[Span]) -> Tensor:
        """One new token a row, q [B, H, 1, D] and k, v [B, G, 1, D], which the spans already end with."""
        pool, lengths = rows[0].pool, [span.length for span in spans]
        rope, longest = pool.geometry.rope, max(lengths)
        if len(rows) != len(self._held) or longest > self._keys.shape[2]:
            with torch.inference_mode(False):  # Zeros, because a masked NaN would still spread.
                shape = (len(rows), k.shape[1], longest + _HEADROOM, k.shape[3])
                self._keys, self._values = (torch.zeros(shape, dtype=k.dtype, device=k.device) for _ in "kv")
            self._held = [(None, 0)] * len(rows)
        for i, (row, span) in enumerate(zip(rows, spans, strict=True)):
            if self._held[i] != (row.view, span.length - 1):
                pages, (resident,) = pool.fetch([span])
                self._keys[i, :, : span.length] = rope.rotate(pages.keys(resident, k.dtype), 0)
                self._values[i, :, : span.length] = pages.values(resident, k.dtype)
            self._held[i] = row.view, span.length

        k, v = pool.pages.as_stored(k, v)
        keys, values = self._keys[:, :, :longest], self._values[:, :, :longest]
        if min(lengths) == longest:
            keys[:, :, -1:], values[:, :, -1:] = rope.rotate(k, longest - 1), v
            return attend(rope.rotate(q, longest - 1), keys, values, pool.geometry)
        last = to_device(lengths, q.device).view(-1, 1, 1) - 1
        places = last[..., None].expand_as(k)
        keys.scatter_(2, places, rope.rotate_to(k, last, longest))
        values.scatter_(2, places, v)
        distance = last[..., None] - torch.arange(longest, device=q.device)
        visible = (distance >= 0) & (distance < (pool.geometry.window or longest))
        return attend(rope.rotate_to(q, last, longest), keys, values, pool.geometry, visible)
