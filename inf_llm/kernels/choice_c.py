"""Launches choice.c. Its twin is choice.py."""

from __future__ import annotations

import torch
from torch import Tensor

from . import choice as twin
from .calls import Call
from .choice import Choice, Stored
from .compiler import compiled, fail
from .pages import Blocks
from .spans_c import STORED

_CALL = Call("choice.c")


def choose_blocks(q: Tensor, near: Tensor, earlier: Tensor, blocks: Blocks, stored: Stored) -> Choice:
    """As its twin in choice.py does."""
    source, moments, geometry, distance = stored
    heads, capacity, size, _ = source.planes[0].shape
    keys, dtype = source.planes[0], source.planes[0].dtype
    kernel = None
    if geometry.softcap is None and geometry.head_dim % 8 == 0 and (source.bits or dtype in STORED):
        group = geometry.heads // heads
        kernel = compiled(
            "choice.c", G=heads, GROUP=group, S=size, D=geometry.head_dim, BYTES=dtype.itemsize, BITS=source.bits
        )
    if kernel is None:
        return twin.choose_blocks(q, near, earlier, blocks, stored)
    q = q.float().contiguous()
    tokens = q.shape[0]
    rows, width = blocks.slots.shape
    taken = blocks.slots.new_empty((tokens, heads, blocks.most_taken))
    scores = q.new_zeros((tokens, width))
    extras = source.key_planes[1:]
    low, step = extras if source.bits else (None, None)
    means, variances = moments.planes
    cos, sin = geometry.rope.angles(distance, distance + 1, q)
    call = _CALL.pack(
        keys=keys,
        scales=extras[0] if extras and not source.bits else None,
        low=low,
        step=step,
        means=means,
        variances=variances,
        q=q,
        cos=cos,
        sin=sin,
        near=near,
        earlier=earlier,
        slots=blocks.slots,
        tokens=blocks.tokens,
        taken=taken,
        scores=scores,
        num_tokens=tokens,
        rows=rows,
        width=width,
        capacity=capacity,
        moments_capacity=means.shape[1],  # It differs from the pages' after a pool has failed to grow.
        shortlist=blocks.shortlist,
        most_taken=blocks.most_taken,
        most_watched=blocks.most_watched,
        most_passed=blocks.most_passed,
        threads=torch.get_num_threads(),
        scale=geometry.scale,
    )
    shapes = q.shape[1:], near.shape, earlier.shape, blocks.tokens.shape[0]
    is_sound = shapes == ((geometry.heads, geometry.head_dim), q.shape[:2], scores.shape, tokens)
    if status := kernel(call) if is_sound else 1:
        fail(status, "the lookup kernel was given blocks that do not fit its queries or its pages")
    return Choice(taken, scores)
