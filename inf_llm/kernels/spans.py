"""Attention over spans of pages: the torch twin of spans_triton.py and spans.c."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .attention import Geometry, attend, causal, logits, mix
from .pages import Pages, Spans, tile_elements
from .rope import Angles, turn

_MAX_JOINED_QUERIES = 64  # Longer spans are served one at a time, by kernels that need no mask.
_HIDDEN = -1e30  # Finite, so that a query with no visible key gives 0 and not NaN.


class Partial(NamedTuple):
    """Attention over some of the keys: fp32 `out` [..., H, D], and the log [..., H] of its normaliser."""

    out: Tensor
    lse: Tensor

    def with_sinks(self, logits: Tensor) -> Partial:
        """The `logits` [H] join each head's softmax, and have no values."""
        return Partial(self.out * (self.lse - logits).sigmoid()[..., None], self.lse.logaddexp(logits))

    def joined(self, other: Partial) -> Tensor:
        return other.out.lerp(self.out, (self.lse - other.lse).sigmoid()[..., None])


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
    if sink_logits is not None:
        return attend_near(q, table, spans, pages, geometry).with_sinks(sink_logits).out.to(q.dtype)
    parts = [
        attend(queries, keys, tile.cut(pages.values(address, q.dtype), spans.skip), geometry, tile.bias)
        for tile, address, queries, keys in _rotated(q, table, spans, pages, geometry)
    ]
    return _end_to_end(parts)


def attend_near(q: Tensor, table: Tensor, spans: Spans, pages: Pages, geometry: Geometry) -> Partial:
    """As `attend_spans`, for queries that will see other keys too."""
    outs, masses = [], []
    for tile, address, queries, keys in _rotated(q, table, spans, pages, geometry):
        outs.append(attend(queries, keys, tile.cut(pages.values(address, q.dtype), spans.skip), geometry, tile.bias))
        z = logits(queries, keys, geometry)
        if tile.bias is not None:
            z += tile.bias
        elif z.shape[2] > 1 or geometry.window:
            z.masked_fill_(~causal(z.shape[2], z.shape[3], z.device, geometry.window), -torch.inf)
        masses.append(z.logsumexp(-1))
    return Partial(_end_to_end(outs).float().contiguous(), _end_to_end(masses).contiguous())


def attend_far(q: Tensor, table: Tensor, spans: Spans, pages: Pages, geometry: Geometry, near: Partial) -> Tensor:
    """Each query has a span of its own, of whole pages, and has seen other keys in `near` -> fp32 [T, H, D]."""
    planes, address = [plane.flatten(0, 1) for plane in pages.operands], pages.address(table)
    if torch.is_grad_enabled():
        # Each token's copy of its keys would outweigh the model, so it is made again for the gradients. By then the
        # pool may have changed.
        used, address = address.unique(return_inverse=True)
        planes = [plane[used] for plane in planes]
    reach = spans.reach

    def far(q: Tensor, address: Tensor, extents: Tensor, *planes: Tensor) -> tuple[Tensor, Tensor]:
        length = address.shape[-1] * pages.page_size
        is_unused = torch.arange(length, device=q.device) >= extents[:, 2, None, None]
        k, v = (_far_tokens(planes[kind::2], address, is_unused).to(q.dtype) for kind in range(2))
        positions = (extents[:, 2] + extents[:, 4] - 1)[:, None, None]
        z = logits(turn(q[:, :, None], geometry.rope.angles(positions, reach, q)), geometry.rope.rotate(k, 0), geometry)
        z = z.masked_fill(is_unused[:, None], _HIDDEN)
        return mix(z.softmax(-1), v)[:, :, 0].float(), z.logsumexp(-1)[:, :, 0]

    at_once = max(tile_elements(q.device) // (address[0].numel() * pages.page_size * geometry.head_dim), 1)
    tiles = zip(q.split(at_once), address.split(at_once), spans.extents.to(q.device).split(at_once), strict=True)
    run = partial(checkpoint, far, use_reentrant=False) if torch.is_grad_enabled() else far
    outs, masses = zip(*[run(*tile, *planes) for tile in tiles], strict=True)
    return near.joined(Partial(torch.cat(outs), torch.cat(masses)))


def _far_tokens(planes: Sequence[Tensor], address: Tensor, is_unused: Tensor) -> Tensor:
    """Keys or values, perhaps with their scales -> [T, G, K * S, D]. An unused page may hold NaN."""
    stored, *scales = (plane[address].flatten(2, 3) for plane in planes)
    return (stored * scales[0] if scales else stored).masked_fill(is_unused[..., None], 0)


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
        key_positions: slice | Tensor = slice(longest)
        if spans.reach_with_gaps:
            positions, key_positions = _beside_gaps(spans.extents[first:stop].to(q.device), size, longest)
        angles = (geometry.rope.angles(each, longest + spans.reach_with_gaps, q) for each in (positions, key_positions))
        queries = slice(done, done + size * (stop - first))
        yield _Tile(slice(first, stop), queries, longest, next(angles), next(angles), bias, unwritten)
        first, done = stop, queries.stop


def _beside_gaps(extents: Tensor, size: int, longest: int) -> tuple[Tensor, Tensor]:
    """The positions [E, 1, size] of some spans' queries, and [E, 1, longest] of their keys."""
    lengths, fronts, gaps = extents[:, 2:, None, None].unbind(1)
    keys = torch.arange(longest, device=extents.device)
    return lengths + gaps + torch.arange(-size, 0, device=extents.device), keys + gaps * (keys >= fronts)


def _end_to_end(parts: list[Tensor]) -> Tensor:
    """Tiles [E, H, L, ...] -> [sum(E * L), H, ...]."""
    parts = [part.transpose(1, 2).flatten(0, 1) for part in parts]
    return parts[0] if len(parts) == 1 else torch.cat(parts)
