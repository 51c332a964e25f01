"""Launches choice.c. Its twin is choice.py."""

from __future__ import annotations

import struct

import torch
from torch import Tensor

from . import choice as twin
from .choice import Choice, Stored
from .compiler import compiled, fail
from .pages import Blocks
from .spans_c import STORED

_CALL = struct.Struct("15P10qd")


def choose_blocks(q: Tensor, near: Tensor, earlier: Tensor, blocks: Blocks, stored: Stored) -> Choice:
    """As a `Chooser` does."""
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
    planes = source.key_planes
    scales, low, step = (keys, *planes[1:]) if source.bits else (planes[-1], keys, keys)  # What it lacks is not read.
    angles = geometry.rope.angles(distance, distance + 1, q)
    tensors = (
        keys,
        scales,
        low,
        step,
        *moments.planes,
        q,
        *angles,
        near,
        earlier,
        blocks.slots,
        blocks.tokens,
        taken,
        scores,
    )
    sizes = tokens, rows, width, capacity, moments.planes[0].shape[1]  # They differ after a pool has failed to grow.
    limits = blocks.shortlist, blocks.most_taken, blocks.most_watched, blocks.most_passed
    call = _CALL.pack(*map(Tensor.data_ptr, tensors), *sizes, *limits, torch.get_num_threads(), geometry.scale)
    shapes = q.shape[1:], near.shape, earlier.shape, blocks.tokens.shape[0]
    is_sound = shapes == ((geometry.heads, geometry.head_dim), q.shape[:2], scores.shape, tokens)
    if status := kernel(call) if is_sound else 1:
        fail(status, "the lookup kernel was given blocks that do not fit its queries or its pages")
    return Choice(taken, scores)
