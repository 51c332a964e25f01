"""How much attention each block would draw: the torch twin of mass_triton.py."""

from __future__ import annotations

import torch
from torch import Tensor

from .attention import cap
from .index import CompactKeys
from .pages import Blocks, Pages, tile_elements


def block_mass(q: Tensor, source: Pages | CompactKeys, blocks: Blocks, softcap: float | None) -> Tensor:
    """log sum exp(q.k) over the keys of each block: scaled q [R, G, Q, D] -> fp32 [R, G, Q, N].

    Past a row's count of blocks the result is undefined.
    """
    rows, heads, num_queries, head_dim = q.shape
    slots = blocks.slots.to(q.device)
    size = source.page_size
    per_tile = max(tile_elements(q.device) // (heads * max(num_queries, head_dim // 4) * size), 1)
    together = max(per_tile // slots.shape[1], 1)
    out = q.new_empty((rows, heads, num_queries, slots.shape[1]), dtype=torch.float32)
    for first in range(0, rows, together):
        some = slice(first, first + together)
        count = max(blocks.bounds[first : first + together])
        for start in range(0, count, per_tile):
            part = slice(start, min(start + per_tile, count))
            z = cap(q[some].float() @ source.keys_in(_as_slice(slots[some, part]), torch.float32).mT, softcap)
            # One shift for the tile is faster than one for each block. What it rounds to zero is never selected.
            peak = z.amax(-1, keepdim=True)
            out[some, :, :, part] = z.sub_(peak).clamp_min_(-80).exp_().unflatten(-1, (-1, size)).sum(-1).log_() + peak
    return out


def _as_slice(slots: Tensor) -> slice | Tensor:
    """One row's adjacent slots can be read in place. Only a host tensor can be checked without waiting for a device."""
    if slots.is_cpu and len(slots) == 1:
        (numbers,) = slots.tolist()
        if numbers == list(range(numbers[0], numbers[-1] + 1)):
            return slice(numbers[0], numbers[-1] + 1)
    return slots
