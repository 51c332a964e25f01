"""How much attention each block would draw."""

from __future__ import annotations

import torch
from torch import Tensor

from .attention import cap
from .index import KeyIndex
from .pages import Pages

_SLAB_LOGITS = 2**20  # Logits computed at a time: they stay in the processor's cache.
_SLAB_KEYS = 2**14


def block_mass(q: Tensor, source: Pages | KeyIndex, slots: Tensor, softcap: float | None) -> Tensor:
    """log sum exp(q.k) over the keys of each block: scaled q [G, Q, D], slots [N] -> fp32 [G, Q, N]."""
    heads, num_queries, _ = q.shape
    per_slab = max(min(_SLAB_LOGITS // (heads * num_queries), _SLAB_KEYS) // source.page_size, 1)
    masses = []
    for slab in slots.split(per_slab):
        keys = source.keys_in(_as_slice(slab), torch.float32).to(q.device)
        z = cap(q.float() @ keys.mT, softcap)
        # One shift for the slab is faster than one for each block. What it rounds to zero is never selected.
        peak = z.amax(-1, keepdim=True)
        masses.append(z.sub_(peak).clamp_min_(-80).exp_().unflatten(-1, (-1, source.page_size)).sum(-1).log_() + peak)
    return torch.cat(masses, -1)


def _as_slice(slots: Tensor) -> slice | Tensor:
    """Adjacent slots can be read in place. Only a host tensor can be checked without waiting for a device."""
    if slots.device.type == "cpu" and bool((slots.diff() == 1).all()):
        return slice(int(slots[0]), int(slots[-1]) + 1)
    return slots
