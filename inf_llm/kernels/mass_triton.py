"""Block mass straight from the compact index or the stored keys; no logits are written. Its twin is mass.py."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from .index import CompactKeys
from .pages import Blocks, Pages
from .spans_triton import LAUNCH_OPTIONS, dot_type, soft_capped, tile_channels

_BLOCKS_PER_PROGRAM = 16


@triton.jit(do_not_specialize=["num_queries", "num_blocks", "capacity", "per_program"])
def mass_kernel(
    q: tl.tensor,  # [R, G, num_queries, D], scaled
    keys: tl.tensor,  # [G, capacity, S, D], or with BITS the index's codes
    low: tl.tensor,  # [G, capacity, D], with BITS
    step: tl.tensor,  # The same; or if SCALED, [G, capacity, S]
    slots: tl.tensor,  # [R, num_blocks]
    counts: tl.tensor,  # [R]
    out: tl.tensor,  # [R, G, num_queries, num_blocks]
    softcap: tl.tensor,
    num_queries: tl.tensor,
    num_blocks: tl.tensor,
    capacity: tl.tensor,
    per_program: tl.tensor,
    G: tl.constexpr,
    S: tl.constexpr,
    D: tl.constexpr,
    BITS: tl.constexpr,
    TILE_D: tl.constexpr,
    TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr,
    SCALED: tl.constexpr,
    CAPPED: tl.constexpr,
    DOT: tl.constexpr,
) -> None:
    i_first = tl.program_id(0) * per_program
    i_pair = tl.program_id(2).to(tl.int64)
    i_row, i_group = i_pair // G, i_pair % G
    o_q = tl.program_id(1) * TILE_Q + tl.arange(0, TILE_Q)
    o_d = tl.arange(0, TILE_D)
    m_q, m_d = o_q < num_queries, o_d < D
    o_row = i_pair * num_queries + o_q
    b_q = tl.load(q + o_row[:, None] * D + o_d[None, :], mask=m_q[:, None] & m_d[None, :], other=0.0).to(DOT)

    for i_block in range(i_first, tl.minimum(i_first + per_program, tl.load(counts + i_row).to(tl.int32))):
        i_page = i_group * capacity + tl.load(slots + i_row * num_blocks + i_block)  # 64 bits
        b_peak = tl.full([TILE_Q], float("-inf"), tl.float32)
        b_total = tl.zeros([TILE_Q], tl.float32)
        for i_key in range(0, S, TILE_K):
            o_key = i_key + tl.arange(0, TILE_K)
            o_token, m_key = i_page * S + o_key, o_key < S
            m_tile = m_key[:, None] & m_d[None, :]
            if BITS:
                p_codes = keys + o_token[:, None] * (D * BITS // 8) + (o_d % (D * BITS // 8))[None, :]
                b_codes = tl.load(p_codes, mask=m_tile, other=0).to(tl.int32)
                b_codes = (b_codes >> (o_d // (D * BITS // 8) * BITS)[None, :]) & ((1 << BITS) - 1)
                b_low = tl.load(low + i_page * D + o_d, mask=m_d, other=0.0).to(tl.float32)
                b_step = tl.load(step + i_page * D + o_d, mask=m_d, other=0.0).to(tl.float32)
                b_k = b_low[None, :] + b_codes.to(tl.float32) * b_step[None, :]
            else:
                b_k = tl.load(keys + o_token[:, None] * D + o_d[None, :], mask=m_tile, other=0.0)
            b_z = tl.dot(b_q, tl.trans(b_k.to(DOT)), input_precision="tf32x3")
            if SCALED:
                b_z *= tl.load(step + o_token, mask=m_key, other=0.0)[None, :]
            if CAPPED:
                b_z = soft_capped(b_z, softcap)
            b_z = tl.where(m_key[None, :], b_z, float("-inf"))
            b_next = tl.maximum(b_peak, tl.max(b_z, 1))
            b_total = b_total * tl.exp(b_peak - b_next) + tl.sum(tl.exp(b_z - b_next[:, None]), 1)
            b_peak = b_next
        tl.store(out + o_row * num_blocks + i_block, b_peak + tl.log(b_total), mask=m_q)


def mass_options(
    page_size: int, head_dim: int, dtype: torch.dtype, bits: int, scaled: bool, capped: bool, few: bool
) -> dict[str, int]:
    is_wide = dtype == torch.float32
    return {
        "S": page_size,
        "D": head_dim,
        "BITS": bits,
        "TILE_D": tile_channels(head_dim),
        "TILE_Q": 16 if few or is_wide else 64,
        "TILE_K": 16 if is_wide or head_dim > 128 else 32,
        "SCALED": scaled,
        "CAPPED": capped,
        "DOT": dot_type(dtype),
        "num_warps": 4,
        **LAUNCH_OPTIONS,
    }


def block_mass(q: Tensor, source: Pages | CompactKeys, blocks: Blocks, softcap: float | None) -> Tensor:
    """log sum exp(q.k) over the keys of each block: scaled q [R, G, Q, D] -> fp32 [R, G, Q, N]."""
    rows, heads, num_queries, head_dim = q.shape
    num_blocks = blocks.slots.shape[1]
    out = q.new_empty((rows, heads, num_queries, num_blocks), dtype=torch.float32)
    if isinstance(source, CompactKeys):
        bits = source.bits
        scaled = False
        planes = source.planes
    else:
        bits, scaled = 0, source.dtype == torch.int8
        planes = [source.planes[0], out, source.operands[2] if scaled else out]
    options = mass_options(source.page_size, head_dim, q.dtype, bits, scaled, softcap is not None, num_queries <= 16)
    grid = triton.cdiv(num_blocks, _BLOCKS_PER_PROGRAM), triton.cdiv(num_queries, options["TILE_Q"]), rows * heads
    tensors = q.contiguous(), *planes, blocks.slots.to(q.device), blocks.counts.to(q.device), out
    numbers = float(softcap or 0), num_queries, num_blocks, source.capacity, _BLOCKS_PER_PROGRAM
    with torch.cuda.device_of(q):
        mass_kernel[grid](*tensors, *numbers, G=heads, **options)
    return out
