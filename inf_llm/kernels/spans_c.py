"""Launches spans.c. Its twin is spans.py."""

from __future__ import annotations

import struct

import torch
from torch import Tensor

from . import spans as twin
from .attention import Geometry
from .compiler import compiled
from .pages import Pages, Spans

_STORED = (torch.float32, torch.bfloat16, torch.int8)
_KEYS_PER_SPLIT = 512  # A decoding step has too few queries to occupy every thread, so its keys are split.


def attend_spans(
    q: Tensor, table: Tensor, spans: Spans, pages: Pages, geometry: Geometry, sink_logits: Tensor | None = None
) -> Tensor:
    """Un-rotated queries [sum(sizes), H, D] against their spans -> the same shape."""
    # A row's first step is the stock model's own call, which keeps the stock logits to their last digits.
    is_first = spans.sizes == spans.lengths and sink_logits is None
    if is_first or not (result := _launch(q, table, spans, pages, geometry, mixes=True)):
        return twin.attend_spans(q, table, spans, pages, geometry, sink_logits)
    return twin.join_splits(*result, sink_logits).to(q.dtype)


def span_mass(q: Tensor, table: Tensor, spans: Spans, pages: Pages, geometry: Geometry) -> Tensor:
    """log sum exp(q.k) over the keys that each query sees -> fp32 [sum(sizes), H]."""
    result = _launch(q, table, spans, pages, geometry, mixes=False)
    return result[1].logsumexp(0) if result else twin.span_mass(q, table, spans, pages, geometry)


def _launch(
    q: Tensor, table: Tensor, spans: Spans, pages: Pages, geometry: Geometry, mixes: bool
) -> tuple[Tensor, Tensor] | None:
    """The output and the log of its normaliser, for each split of the keys; None for what the kernel does not serve."""
    group = geometry.heads // geometry.kv_heads
    size = max(spans.sizes)
    longest = max(spans.lengths)
    # For many queries in half precision, a processor's matrix units beat fp32 arithmetic.
    is_served = geometry.softcap is None and geometry.head_dim % 8 == 0 and (size == 1 or q.dtype == torch.float32)
    sizes = {"G": geometry.kv_heads, "GROUP": group, "S": pages.page_size, "D": geometry.head_dim}
    if not (is_served and pages.dtype in _STORED):
        return None
    kernel = compiled("spans.c", **sizes, BYTES=pages.dtype.itemsize)
    if kernel is None:
        return None
    split_size = _KEYS_PER_SPLIT if size == 1 else longest
    splits = -(-longest // split_size)
    q = q.float().contiguous()
    lse = q.new_empty((splits, *q.shape[:2]))
    out = q.new_empty((splits, *q.shape)) if mixes else lse
    tensors = *(pages.operands * 2)[:4], q, *geometry.rope.tables(longest, q), table, spans.extents
    pointers = *map(Tensor.data_ptr, tensors), out.data_ptr() if mixes else 0, lse.data_ptr()
    strides = table.stride(0), table.stride(1) if table.shape[1] > 1 else 0  # One table may serve all KV heads.
    counts = table.shape[0], q.shape[0], size * group, pages.capacity, table.shape[-1], *strides
    keys = spans.skip, geometry.window or longest, splits, split_size
    call = struct.pack("11P12qd", *pointers, *counts, *keys, torch.get_num_threads(), geometry.scale)
    shapes = q.shape[1:], spans.extents.shape[0], tensors[0].shape[0], tensors[0].shape[3]
    expected = (geometry.heads, geometry.head_dim), table.shape[0], geometry.kv_heads, geometry.head_dim
    if shapes != expected or kernel(call):
        raise ValueError("the attention kernel was given spans that do not fit its queries or its pages")
    return out, lse
