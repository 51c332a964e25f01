"""Flash attention over spans, read straight from the pages and rotated on the fly. Its twin is spans.py.

Prefixes: i_ an index, o_ offsets, m_ a mask, p_ pointers, b_ a tile.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import spans as on_sdpa
from .attention import Geometry
from .pages import Pages, Spans
from .spans import Partial

LEAST_PROGRAMS = 132  # An H100's multiprocessors. A decoding step has too few queries for them, so its keys are split.
_FEWEST_KEYS_PER_SPLIT = 64
_MOST_KEYS_PER_SPLIT = 512
_FEW_SPANS = 64
_PREFILL_TILES = {  # By architecture and head size: (queries, keys).
    80: {64: (128, 32), 128: (128, 32), 256: (32, 16)},
    90: {64: (128, 64), 128: (128, 32), 256: (64, 16)},
}
LAUNCH_OPTIONS = {"num_stages": 2, "enable_fp_fusion": True}


@triton.jit
def soft_capped(b_z: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    return softcap * (2 * tl.sigmoid(2 * b_z / softcap) - 1)


@triton.jit
def _rotated(
    p_x: tl.tensor, p_angle: tl.tensor, p_sin: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The two halves of a tile of vectors, each turned by its position's angle, in fp32."""
    b_first = tl.load(p_x, mask=mask, other=0.0).to(tl.float32)
    b_second = tl.load(p_x + HALF, mask=mask, other=0.0).to(tl.float32)
    b_cos = tl.load(p_angle, mask=mask, other=0.0).to(tl.float32)
    b_sin = tl.load(p_sin + HALF, mask=mask, other=0.0).to(tl.float32)
    return b_first * b_cos - b_second * b_sin, b_second * b_cos + b_first * b_sin


@triton.jit(do_not_specialize=["tokens", "capacity", "span_stride", "head_stride", "skip", "window", "split_size"])
def attention_kernel(
    q: tl.tensor,  # [tokens, H, D]: all spans' queries, end to end
    keys: tl.tensor,  # [G, capacity, S, D]
    values: tl.tensor,
    key_scales: tl.tensor,  # [G, capacity, S], if SCALED
    value_scales: tl.tensor,
    cos: tl.tensor,  # [positions, D]
    sin: tl.tensor,
    table: tl.tensor,  # [E, G, P]
    extents: tl.tensor,  # [E, 5]: first query, queries, keys, front, gap
    out: tl.tensor,  # [splits, tokens, H, D]
    lse: tl.tensor,  # [splits, tokens, H]
    scale: tl.tensor,
    softcap: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    span_stride: tl.tensor,
    head_stride: tl.tensor,
    skip: tl.tensor,
    window: tl.tensor,
    split_size: tl.tensor,
    G: tl.constexpr,
    GROUP: tl.constexpr,
    S: tl.constexpr,
    D: tl.constexpr,
    TILE_D: tl.constexpr,
    TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr,
    SCALED: tl.constexpr,
    CAPPED: tl.constexpr,
    DOT: tl.constexpr,
) -> None:
    """A program serves a tile of (query, head) pairs of one KV head, so the heads of a group share each key load."""
    i_tile = tl.program_id(1)
    i_split = tl.program_id(2)
    i_span = tl.program_id(0) // G
    i_group = (tl.program_id(0) % G).to(tl.int64)
    num_queries = tl.load(extents + 5 * i_span + 1).to(tl.int32)
    num_keys = tl.load(extents + 5 * i_span + 2).to(tl.int32)
    front = tl.load(extents + 5 * i_span + 3).to(tl.int32)
    gap = tl.load(extents + 5 * i_span + 4).to(tl.int32)
    if i_tile * TILE_Q >= num_queries * GROUP:
        return
    p_table = table + i_span * span_stride + i_group * head_stride
    past = num_keys - num_queries

    o_pair = i_tile * TILE_Q + tl.arange(0, TILE_Q)
    o_position = past + o_pair // GROUP
    o_q = ((tl.load(extents + 5 * i_span) + o_pair // GROUP) * G + i_group) * GROUP + o_pair % GROUP
    o_half = tl.arange(0, TILE_D // 2)
    o_d = tl.arange(0, TILE_D)
    m_q = o_position < num_keys
    m_half = o_half < D // 2
    m_d = o_d < D
    o_angle = (o_position + gap).to(tl.int64)[:, None] * D + o_half[None, :]
    p_q = q + o_q[:, None] * D + o_half[None, :]
    b_q1, b_q2 = _rotated(p_q, cos + o_angle, sin + o_angle, m_q[:, None] & m_half[None, :], D // 2)
    b_q1 = b_q1.to(DOT)
    b_q2 = b_q2.to(DOT)

    b_peak = tl.full([TILE_Q], -1e30, tl.float32)  # Finite, so that a tile with no visible key gives 0 and not NaN.
    b_total = tl.zeros([TILE_Q], tl.float32)
    b_out = tl.zeros([TILE_Q, TILE_D], tl.float32)
    first = tl.maximum(i_split * split_size, past + i_tile * TILE_Q // GROUP - window + 1)
    stop = tl.minimum(tl.minimum((i_split + 1) * split_size, num_keys), past + ((i_tile + 1) * TILE_Q - 1) // GROUP + 1)
    for i_key in range(first, stop, TILE_K):
        o_key = i_key + tl.arange(0, TILE_K)
        m_key = o_key < stop
        b_slot = tl.load(p_table + (o_key + skip) // S, mask=m_key, other=0)
        o_token = (i_group * capacity + b_slot) * S + (o_key + skip) % S  # 64 bits: a long pool overflows 32.
        o_turn = tl.where(o_key < front, o_key, o_key + gap).to(tl.int64)[:, None] * D + o_half[None, :]
        p_k = keys + o_token[:, None] * D + o_half[None, :]
        b_k1, b_k2 = _rotated(p_k, cos + o_turn, sin + o_turn, m_key[:, None] & m_half[None, :], D // 2)
        b_z = tl.dot(b_q1, tl.trans(b_k1.to(DOT)), input_precision="tf32x3")
        b_z = tl.dot(b_q2, tl.trans(b_k2.to(DOT)), b_z, input_precision="tf32x3") * scale
        if SCALED:
            b_z *= tl.load(key_scales + o_token, mask=m_key, other=0.0)[None, :]
        if CAPPED:
            b_z = soft_capped(b_z, softcap)
        b_distance = o_position[:, None] - o_key[None, :]
        b_z = tl.where(m_key[None, :] & (b_distance >= 0) & (b_distance < window), b_z, float("-inf"))

        b_next = tl.maximum(b_peak, tl.max(b_z, 1))
        b_fade = tl.exp(b_peak - b_next)
        b_weight = tl.exp(b_z - b_next[:, None])
        b_peak = b_next
        b_total = b_total * b_fade + tl.sum(b_weight, 1)
        b_v = tl.load(values + o_token[:, None] * D + o_d[None, :], mask=m_key[:, None] & m_d[None, :], other=0.0)
        if SCALED:
            b_v = b_v.to(tl.float32) * tl.load(value_scales + o_token, mask=m_key, other=0.0)[:, None]
        b_out = tl.dot(b_weight.to(DOT), b_v.to(DOT), b_out * b_fade[:, None], input_precision="tf32x3")

    b_total = tl.maximum(b_total, 1e-30)
    o_out = i_split.to(tl.int64) * G * GROUP * tokens + o_q
    b_mixed = (b_out / b_total[:, None]).to(out.dtype.element_ty)
    tl.store(out + o_out[:, None] * D + o_d[None, :], b_mixed, mask=m_q[:, None] & m_d[None, :])
    tl.store(lse + o_out, b_peak + tl.log(b_total), mask=m_q)


@triton.jit(do_not_specialize=["splits"])
def join_kernel(
    parts: tl.tensor,  # [splits, tokens, H, D]
    parts_lse: tl.tensor,  # [splits, tokens, H]
    near: tl.tensor,  # [tokens, H, D], if HAS_NEAR
    near_lse: tl.tensor,
    out: tl.tensor,  # [tokens, H, D]
    lse: tl.tensor,
    splits: tl.tensor,
    D: tl.constexpr,
    HAS_NEAR: tl.constexpr,
    TILE_D: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
) -> None:
    """Makes one softmax of several. A program serves some channels of one query and head."""
    i_q = tl.program_id(0).to(tl.int64)
    o_d = tl.program_id(1) * TILE_D + tl.arange(0, TILE_D)
    m_d = o_d < D
    if HAS_NEAR:
        peak = tl.load(near_lse + i_q)
        total = tl.full([], 1.0, tl.float32)
        b_out = tl.load(near + i_q * D + o_d, mask=m_d, other=0.0)
    else:
        peak = tl.full([], -1e30, tl.float32)
        total = tl.full([], 0.0, tl.float32)
        b_out = tl.zeros([TILE_D], tl.float32)
    for i_first in range(0, splits, TILE_SPLITS):
        o_split = i_first + tl.arange(0, TILE_SPLITS)
        m_split = o_split < splits
        o_part = o_split.to(tl.int64) * tl.num_programs(0) + i_q
        b_lse = tl.load(parts_lse + o_part, mask=m_split, other=float("-inf"))
        b_part = tl.load(parts + o_part[:, None] * D + o_d[None, :], mask=m_split[:, None] & m_d[None, :], other=0.0)
        higher = tl.maximum(peak, tl.max(b_lse, 0))
        fade = tl.exp(peak - higher)
        b_weight = tl.exp(b_lse - higher)
        total = total * fade + tl.sum(b_weight, 0)
        b_out = b_out * fade + tl.sum(b_weight[:, None] * b_part.to(tl.float32), 0)
        peak = higher
    tl.store(out + i_q * D + o_d, (b_out / total).to(out.dtype.element_ty), mask=m_d)
    tl.store(lse + i_q, peak + tl.log(total), mask=tl.program_id(1) == 0)


def dot_type(dtype: torch.dtype) -> tl.dtype:
    """Triton's interpreter miscomputes in bf16, so it gets fp32."""
    if dtype == torch.bfloat16 and not triton.knobs.runtime.interpret:
        return tl.bfloat16
    return tl.float16 if dtype == torch.float16 else tl.float32


def tile_channels(head_dim: int) -> int:
    return max(int(triton.next_power_of_2(head_dim)), 32)


def attention_options(
    geometry: Geometry, page_size: int, dtype: torch.dtype, scaled: bool, decoding: bool, arch: int
) -> dict[str, int]:
    """Tiles that spill next to no registers, and do not pass 99 KB of shared memory."""
    channels = tile_channels(geometry.head_dim)
    if decoding or dtype == torch.float32:
        tile_q = 16
        tile_k = 32 if channels <= 128 and dtype != torch.float32 else 16
        warps = 4
    else:
        tile_q, tile_k, warps = *_PREFILL_TILES[90 if arch // 10 == 9 else 80][max(channels, 64)], 8
    return {
        "G": geometry.kv_heads,
        "GROUP": geometry.heads // geometry.kv_heads,
        "S": page_size,
        "D": geometry.head_dim,
        "TILE_D": channels,
        "TILE_Q": tile_q,
        "TILE_K": tile_k,
        "SCALED": scaled,
        "CAPPED": geometry.softcap is not None,
        "DOT": dot_type(dtype),
        "num_warps": warps,
        **LAUNCH_OPTIONS,
    }


def join_options(queries: int, head_dim: int, has_near: bool) -> dict[str, int]:
    """With few queries, a head's channels are shared out among programs."""
    channels = 16 if queries < LEAST_PROGRAMS else tile_channels(head_dim)
    tiles = {"TILE_D": channels, "TILE_SPLITS": 512 // channels, "num_warps": 1}
    return {"D": head_dim, "HAS_NEAR": has_near, **tiles, **LAUNCH_OPTIONS}


def attend_spans(
    q: Tensor, table: Tensor, spans: Spans, pages: Pages, geometry: Geometry, sink_logits: Tensor | None = None
) -> Tensor:
    """Un-rotated queries [sum(sizes), H, D] against their spans -> the same shape.

    A prompt goes to SDPA, as in the stock model, unless it has logits to cap or sinks. A decoding step does not: SDPA
    would need a rotated copy of all keys for each token, and under a graph a mask, which its flash kernel refuses.
    """
    if sink_logits is not None:
        return attend_near(q, table, spans, pages, geometry).with_sinks(sink_logits).out.to(q.dtype)
    if spans.most_queries > 1 and geometry.softcap is None:
        return on_sdpa.attend_spans(q, table, spans, pages, geometry)
    return _joined(_in_splits(q, table, spans, pages, geometry), None, q.dtype).out


def attend_near(q: Tensor, table: Tensor, spans: Spans, pages: Pages, geometry: Geometry) -> Partial:
    return _joined(_in_splits(q, table, spans, pages, geometry), None, torch.float32)


def attend_far(q: Tensor, table: Tensor, spans: Spans, pages: Pages, geometry: Geometry, near: Partial) -> Tensor:
    """In the queries' dtype, which saves the caller a kernel."""
    return _joined(_in_splits(q, table, spans, pages, geometry), near, q.dtype).out


def _in_splits(q: Tensor, table: Tensor, spans: Spans, pages: Pages, geometry: Geometry) -> Partial:
    """Attention over each split of the keys: [splits, T, H, ...]."""
    pairs = spans.most_queries * geometry.heads // geometry.kv_heads
    is_decoding = pairs <= 16
    keys, values, *scales = pages.operands
    arch = 10 * torch.cuda.get_device_capability(q.device)[0] if q.is_cuda else 80
    options = attention_options(geometry, pages.page_size, q.dtype, bool(scales), is_decoding, arch)
    programs = len(table) * geometry.kv_heads
    split_size = max(spans.longest, 1)
    if is_decoding and len(table) <= _FEW_SPANS:
        tiles = spans.longest // triton.cdiv(LEAST_PROGRAMS, programs) // options["TILE_K"]
        split_size = min(max(tiles * options["TILE_K"], _FEWEST_KEYS_PER_SPLIT), _MOST_KEYS_PER_SPLIT)
    splits = max(triton.cdiv(spans.longest, split_size), 1)

    lse = q.new_empty((splits, *q.shape[:2]), dtype=torch.float32)
    out = q.new_empty((splits, *q.shape), dtype=torch.float32 if is_decoding else q.dtype)
    grid = programs, triton.cdiv(pairs, options["TILE_Q"]), splits
    stored = keys, values, *(scales or (lse, lse)), *geometry.rope.tables(spans.reach, q)
    tensors = q.contiguous(), *stored, table, spans.extents.to(q.device), out, lse
    strides = table.expand(-1, geometry.kv_heads, -1).stride()[:2]
    numbers = len(q), pages.capacity, *strides, spans.skip, geometry.window or spans.reach, split_size
    with torch.cuda.device_of(q):
        attention_kernel[grid](*tensors, float(geometry.scale), float(geometry.softcap or 0), *numbers, **options)
    return Partial(out, lse)


def _joined(parts: Partial, near: Partial | None, dtype: torch.dtype) -> Partial:
    splits, tokens, heads, head_dim = parts.out.shape
    if splits == 1 and near is None:
        return Partial(parts.out[0].to(dtype), parts.lse[0])
    result = Partial(parts.out.new_empty(parts.out.shape[1:], dtype=dtype), parts.lse.new_empty((tokens, heads)))
    options = join_options(tokens * heads, head_dim, near is not None)
    grid = tokens * heads, triton.cdiv(head_dim, options["TILE_D"])
    with torch.cuda.device_of(parts.out):
        join_kernel[grid](*parts, *(near or parts), *result, splits, **options)
    return result
