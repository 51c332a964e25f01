"""Attention over spans of pages: the torch twin of spans_triton.py and spans.c."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from .attention import Geometry, attend, causal, logits
from .pages import Pages, Spans, tile_elements
from .rope import Angles, turn

_MAX_JOINED_QUERIES = 64  # Longer spans are served one at a time, by kernels that need no mask.


@dataclass(frozen=True)
class _Tile:
    """Spans with equally many queries, side by side. Where their lengths differ, `bias` and `unwritten` say so."""

    spans: slice
    queries: slice
    longest: int
    query_angles: Angles
    key_angles: Angles
    bias: Tensor | None
    unwritten: Tensor | None

    def cut(self, x: Tensor, skip: int) -> Tensor:
        """The spans' tokens of gathered pages. What lies past a span's end may be NaN, which no mask would hide."""
        x = x[:, :, skip : skip + self.longest]
        if self.unwritten is not None:
            x[:, :, -self.unwritten.shape[2] :].masked_fill_(self.unwritten, 0)
        return x


def attend_spans(
    q: Tensor, table: Tensor, spans: Spans, pages: Pages, geometry: Geometry, sink_logits: Tensor | None = None
) -> Tensor:
    """Un-rotated queries [sum(sizes), H, D] against their spans -> the same shape.

    `sink_logits` [H] join each head's softmax, and have no values.
    """
    parts = [
        attend(queries, keys, tile.cut(pages.values(address, q.dtype), spans.skip), geometry, tile.bias)
        for tile, address, queries, keys in _rotated(q, table, spans, pages, geometry)
    ]
    if sink_logits is None:
        return _end_to_end(parts)
    kept = (span_mass(q, table, spans, pages, geometry) - sink_logits).sigmoid()
    return (_end_to_end(parts) * kept[..., None]).to(q.dtype)


def span_mass(q: Tensor, table: Tensor, spans: Spans, pages: Pages, geometry: Geometry) -> Tensor:
    """log sum exp(q.k) over the keys that each query sees -> fp32 [sum(sizes), H]."""
    parts = []
    for tile, _, queries, keys in _rotated(q, table, spans, pages, geometry):
        z = logits(queries, keys, geometry)
        if tile.bias is not None:
            z += tile.bias
        elif z.shape[2] > 1 or geometry.window:
            z.masked_fill_(~causal(z.shape[2], z.shape[3], z.device, geometry.window), -torch.inf)
        parts.append(z.logsumexp(-1))
    return _end_to_end(parts)


def join_splits(out: Tensor, lse: Tensor, sink_logits: Tensor | None) -> Tensor:
    """A fused kernel's outputs [splits, ..., D] for parts of the keys, weighted by their normalisers."""
    if sink_logits is not None:
        return (out * (lse - lse.logsumexp(0).logaddexp(sink_logits)).exp()[..., None]).sum(0)
    return out[0] if out.shape[0] == 1 else (out * lse.softmax(0)[..., None]).sum(0)


def _rotated(
    q: Tensor, table: Tensor, spans: Spans, pages: Pages, geometry: Geometry
) -> Iterator[tuple[_Tile, Tensor, Tensor, Tensor]]:
    """Each tile, with the address of its pages, its queries [E, H, L, D] and its keys [E, G, T, D]."""
    key = geometry, q.device, q.dtype
    if (tiles := spans.memo.get(key)) is None:
        tiles = spans.memo[key] = list(_tiles(spans, geometry, q))
    for tile in cast(list[_Tile], tiles):
        address = pages.address(table[tile.spans, :, : -(-(spans.skip + tile.longest) // pages.page_size)])
        queries = q[tile.queries].view(len(address), -1, *q.shape[1:]).transpose(1, 2)
        keys = tile.cut(pages.keys(address, q.dtype), spans.skip)
        yield tile, address, turn(queries, tile.query_angles), turn(keys, tile.key_angles)


def _tiles(spans: Spans, geometry: Geometry, q: Tensor) -> Iterator[_Tile]:
    first = done = 0
    while first < len(spans.sizes):
        size = spans.sizes[first]
        stop = first + 1
        longest = spans.lengths[first]
        room = tile_elements(q.device) // 2 // max(geometry.kv_heads * geometry.head_dim, geometry.heads * size)
        while stop < len(spans.sizes) and spans.sizes[stop] == size <= _MAX_JOINED_QUERIES:
            if (stop + 1 - first) * max(longest, spans.lengths[stop]) > room:
                break
            stop, longest = stop + 1, max(longest, spans.lengths[stop])
        shortest = 0 if spans.is_padded else min(spans.lengths[first:stop])
        positions: slice | Tensor = slice(longest - size, longest)
        bias = unwritten = None
        if shortest < longest:
            lengths = spans.extents[first:stop, 2, None, None].to(q.device)
            positions = lengths + torch.arange(-size, 0, device=q.device)
            keys = torch.arange(longest, device=q.device)
            distance = positions[..., None] - keys
            hidden = (distance < 0) | (distance >= (geometry.window or longest))
            bias = q.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
            unwritten = (keys[shortest:] >= lengths)[..., None]
        angles = (geometry.rope.angles(each, longest, q) for each in (positions, slice(longest)))
        queries = slice(done, done + size * (stop - first))
        yield _Tile(slice(first, stop), queries, longest, next(angles), next(angles), bias, unwritten)
        first, done = stop, queries.stop


def _end_to_end(parts: list[Tensor]) -> Tensor:
    """Tiles [E, H, L, ...] -> [sum(E * L), H, ...]."""
    parts = [part.transpose(1, 2).flatten(0, 1) for part in parts]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
