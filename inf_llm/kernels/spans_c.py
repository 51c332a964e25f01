"""Launches spans.c. Its twin is spans.py."""

from __future__ import annotations

import torch
from torch import Tensor

from ..system.machine import multiplies_halves
from . import spans as twin
from .attention import Geometry
from .calls import Call
from .compiler import compiled, fail
from .pages import Pages, Spans
from .spans import Partial

STORED = (torch.float32, torch.bfloat16, torch.int8)
_KEYS_PER_SPLIT = 512  # A decoding step has too few queries to occupy every thread, so its keys are split.
_FEW_SPANS = 16
_CALL = Call("spans.c")


def attend_spans(
    q: Tensor, table: Tensor, spans: Spans, pages: Pages, geometry: Geometry, sink_logits: Tensor | None = None
) -> Tensor:
    """Un-rotated queries [sum(sizes), H, D] against their spans -> the same shape."""
    # A row's first step is the stock model's own call, which keeps the stock logits to their last digits.
    is_first = spans.sizes == spans.lengths and sink_logits is None and not spans.may_differ
    # For many queries in half precision, a processor's matrix units beat fp32 arithmetic.
    is_slower = spans.most_queries > 1 and q.dtype != torch.float32 and multiplies_halves(q.dtype)
    if is_first or is_slower or not (result := _launch(q, table, spans, pages, geometry)):
        return twin.attend_spans(q, table, spans, pages, geometry, sink_logits)
    return (result if sink_logits is None else result.with_sinks(sink_logits)).out.to(q.dtype)


def attend_near(q: Tensor, table: Tensor, spans: Spans, pages: Pages, geometry: Geometry) -> Partial:
    return _launch(q, table, spans, pages, geometry) or twin.attend_near(q, table, spans, pages, geometry)


def attend_far(q: Tensor, table: Tensor, spans: Spans, pages: Pages, geometry: Geometry, near: Partial) -> Tensor:
    """It may overwrite `near`."""
    result = _launch(q, table, spans, pages, geometry, near)
    return result.out if result else twin.attend_far(q, table, spans, pages, geometry, near)


def _launch(
    q: Tensor, table: Tensor, spans: Spans, pages: Pages, geometry: Geometry, earlier: Partial | None = None
) -> Partial | None:
    """None for what the kernel does not serve."""
    heads, capacity, size, head_dim = pages.planes[0].shape
    group = geometry.heads // heads
    if geometry.softcap is not None or head_dim % 8 or pages.dtype not in STORED:
        return None
    kernel = compiled("spans.c", G=heads, GROUP=group, S=size, D=head_dim, BYTES=pages.dtype.itemsize)
    if kernel is None:
        return None
    split_size = _KEYS_PER_SPLIT if spans.most_queries == 1 and table.shape[0] <= _FEW_SPANS else spans.longest
    splits = -(-spans.longest // split_size) or 1
    q = q.float().contiguous()
    result = earlier or Partial(q.new_empty(q.shape), q.new_empty(q.shape[:2]))
    cos, sin = geometry.rope.tables(spans.reach, q)
    keys, values, key_scales, value_scales = (*pages.operands, None, None)[:4]
    span_stride, head_stride, _ = table.stride()
    call = _CALL.pack(
        keys=keys,
        values=values,
        key_scales=key_scales,
        value_scales=value_scales,
        q=q,
        cos=cos,
        sin=sin,
        table=table,
        extents=spans.extents,
        out=result.out,
        lse=result.lse,
        spans=table.shape[0],
        tokens=q.shape[0],
        pairs=spans.most_queries * group,
        capacity=capacity,
        width=table.shape[-1],
        span_stride=span_stride,
        head_stride=head_stride if table.shape[1] > 1 else 0,  # One table may serve all KV heads.
        skip=spans.skip,
        window=geometry.window or spans.reach,
        positions=cos.shape[0],
        splits=splits,
        split_size=split_size,
        continues=earlier is not None,
        threads=torch.get_num_threads(),
        scale=geometry.scale,
    )
    shapes = q.shape[1:], spans.extents.shape[0], result.out.shape, heads
    is_sound = shapes == ((geometry.heads, head_dim), table.shape[0], q.shape, geometry.kv_heads)
    if status := kernel(call) if is_sound else 1:
        fail(status, "the attention kernel was given spans that do not fit its queries or its pages")
    return result
