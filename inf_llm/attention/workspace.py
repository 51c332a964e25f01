"""Decoding on the torch path: every row's view side by side, so that all rows meet in one attention call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..kernels.attention import attend
from ..kernels.pages import Span, to_device
from .context_manager import ContextManager, View
from .pool import Pool

_HEADROOM = 64  # Tokens.
_VALUES_LIMIT = 2**27  # Bytes, in all layers.


@dataclass
class _Copy:
    """One layer's rotated keys and perhaps its values, [B, G, capacity, D], with each row's view and length."""

    keys: Tensor
    values: Tensor | None
    held: list[tuple[View | None, int]]


class Workspace:
    """Keeps a copy of each row's view, so that between lookups a token costs one write.

    It only saves work: a row whose view has changed is gathered again from its pages. Keys are always kept, since
    they are costly to rotate. Values are kept up to a limit, and the layers past it gather theirs for every token.
    """

    def __init__(self) -> None:
        self._copies: dict[int, _Copy] = {}
        self._scratch: dict[torch.device, Tensor] = {}  # Reused, so that it stays in the processor's cache.

    def __deepcopy__(self, memo: dict[int, object]) -> Workspace:
        return Workspace()

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, rows: Sequence[ContextManager], spans: Sequence[Span]
    ) -> Tensor:
        """One new token a row, q [B, H, 1, D] and k, v [B, G, 1, D], which the spans already end with."""
        pool, lengths = rows[0].pool, [span.length for span in spans]
        rope, longest = pool.geometry.rope, max(lengths)
        copy = self._copy_for(layer, k, longest)
        _refresh(copy, rows, spans)

        last: int | Tensor = longest - 1
        visible = None
        if min(lengths) < longest:
            last = to_device(lengths, q.device).view(-1, 1, 1) - 1
            distance = last[..., None] - torch.arange(longest, device=q.device)
            visible = (distance >= 0) & (distance < (pool.geometry.window or longest))
        k, v = pool.pages.as_stored(k, v)
        keys = _end_with(copy.keys[:, :, :longest], rope.rotate_to(k, last, longest), last)
        if copy.values is None:
            values = self._gather_values(pool, spans)
        else:
            values = _end_with(copy.values[:, :, :longest], v, last)
        return attend(rope.rotate_to(q, last, longest), keys, values, pool.geometry, visible)

    def _copy_for(self, layer: int, k: Tensor, longest: int) -> _Copy:
        copy = self._copies.get(layer)
        if copy is None or len(copy.held) != len(k) or copy.keys.shape[2] < longest:
            others = (other.values for other in self._copies.values() if other is not copy)
            room = _VALUES_LIMIT - sum(values.nbytes for values in others if values is not None)
            with torch.inference_mode(False):  # Zeros, because a masked NaN would still spread.
                keys = torch.zeros(*k.shape[:2], longest + _HEADROOM, k.shape[3], dtype=k.dtype, device=k.device)
                values = torch.zeros_like(keys) if keys.nbytes <= room else None
            copy = self._copies[layer] = _Copy(keys, values, [(None, 0)] * len(k))
        return copy

    def _gather_values(self, pool: Pool, spans: Sequence[Span]) -> Tensor:
        """[B, G, longest, D], valid until the next call."""
        pages, spans = pool.fetch(spans)
        width, longest = max(span.table.shape[1] for span in spans), max(span.length for span in spans)
        tables = (span.table for span in spans)
        table = torch.stack([x if x.shape[1] == width else pad(x, (0, width - x.shape[1])) for x in tables])
        size, scratch = table.numel() * pages.page_size * pool.geometry.head_dim, self._scratch.get(pool.device)
        if scratch is None or len(scratch) < size or scratch.dtype != pages.dtype:
            with torch.inference_mode(False):
                scratch = self._scratch[pool.device] = torch.empty(size, dtype=pages.dtype, device=pool.device)
        values = pages.values(Span(table, spans[0].skip, longest), pool.dtype, scratch[:size])
        for i, span in enumerate(spans):
            if span.length < longest:
                values[i, :, span.length :] = 0  # Unwritten, or another row's.
        return values


def _refresh(copy: _Copy, rows: Sequence[ContextManager], spans: Sequence[Span]) -> None:
    """Gather again the rows that have changed by more than their last token."""
    for i, (row, span) in enumerate(zip(rows, spans, strict=True)):
        if copy.held[i] != (row.view, span.length - 1):
            pages, (resident,) = row.pool.fetch([span])
            copy.keys[i, :, : span.length] = row.pool.geometry.rope.rotate(pages.keys(resident, row.pool.dtype), 0)
            if copy.values is not None:
                copy.values[i, :, : span.length] = pages.values(resident, row.pool.dtype)
        copy.held[i] = row.view, span.length


def _end_with(views: Tensor, token: Tensor, last: int | Tensor) -> Tensor:
    """Write each row's token [B, G, 1, D] at its last position."""
    if isinstance(last, int):
        views[:, :, last:] = token
        return views
    return views.scatter_(2, last[..., None].expand_as(token), token)
