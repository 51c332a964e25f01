"""The two routines of a choice of blocks that read pages, each where they lie. Their twins are in choice.py."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .choice import Chooser
from .index import CompactKeys, Moments
from .pages import Pages
from .spans_triton import LAUNCH_OPTIONS, soft_capped, tile_channels

_TILE_ELEMENTS = 4096  # Of keys or moments. With four warps they stay in registers.


@triton.jit(do_not_specialize=["num_blocks", "capacity"])
def estimate_kernel(
    q: tl.tensor,  # [T, G, GROUP, D], scaled
    near: tl.tensor,  # [T, G, GROUP]
    means: tl.tensor,  # [G, capacity, D]
    variances: tl.tensor,
    slots: tl.tensor,  # [T, num_blocks]
    out: tl.tensor,  # [T, G, num_blocks]
    reach: tl.tensor,
    num_blocks: tl.tensor,
    capacity: tl.tensor,
    G: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    TILE_D: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program serves a tile of blocks, for one token and KV head."""
    i_pair = tl.program_id(0).to(tl.int64)
    o_block = tl.program_id(1) * TILE + tl.arange(0, TILE)
    o_d = tl.arange(0, TILE_D)
    m_d = o_d < D
    b_slot = tl.load(slots + i_pair // G * num_blocks + o_block, mask=o_block < num_blocks, other=-1)
    o_moment = (i_pair % G * capacity + b_slot)[:, None] * D + o_d[None, :]
    m_tile = (b_slot >= 0)[:, None] & m_d[None, :]
    b_mean = tl.load(means + o_moment, mask=m_tile, other=0.0).to(tl.float32)
    b_variance = tl.load(variances + o_moment, mask=m_tile, other=0.0).to(tl.float32)
    b_best = tl.full([TILE], float("-inf"), tl.float32)
    for i_head in range(GROUP):
        b_q = tl.load(q + (i_pair * GROUP + i_head) * D + o_d, mask=m_d, other=0.0)[None, :]
        b_logit = tl.sum(b_q * b_mean, 1) + tl.sqrt(tl.sum(b_q * b_q * b_variance, 1) * reach)
        b_best = tl.maximum(b_best, b_logit - tl.load(near + i_pair * GROUP + i_head))
    tl.store(out + i_pair * num_blocks + o_block, b_best, mask=o_block < num_blocks)


@triton.jit(do_not_specialize=["num_blocks", "capacity"])
def mass_kernel(
    q: tl.tensor,  # [T, G, GROUP, D], scaled
    keys: tl.tensor,  # [G, capacity, S, D], or with BITS the index's codes
    low: tl.tensor,  # [G, capacity, D], with BITS
    step: tl.tensor,  # The same; or if SCALED, [G, capacity, S]
    slots: tl.tensor,  # [T, G, num_blocks]
    out: tl.tensor,  # [T, G, GROUP, num_blocks]
    softcap: tl.tensor,
    num_blocks: tl.tensor,
    capacity: tl.tensor,
    G: tl.constexpr,
    GROUP: tl.constexpr,
    S: tl.constexpr,
    D: tl.constexpr,
    BITS: tl.constexpr,
    TILE_D: tl.constexpr,
    TILE_GROUP: tl.constexpr,
    TILE: tl.constexpr,
    SCALED: tl.constexpr,
    CAPPED: tl.constexpr,
) -> None:
    """A program serves one block, for one token and KV head. Reading it is the cost, so no tensor core would help."""
    i_program = tl.program_id(0).to(tl.int64)
    i_pair = i_program // num_blocks
    i_slot = tl.load(slots + i_program)
    if i_slot < 0:
        return
    i_page = i_pair % G * capacity + i_slot
    o_d = tl.arange(0, TILE_D)
    o_head = tl.arange(0, TILE_GROUP)
    m_d = o_d < D
    b_peak = tl.full([TILE_GROUP], -1e30, tl.float32)
    b_total = tl.zeros([TILE_GROUP], tl.float32)
    for i_key in range(0, S, TILE):
        o_key = i_key + tl.arange(0, TILE)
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
            b_k = tl.load(keys + o_token[:, None] * D + o_d[None, :], mask=m_tile, other=0.0).to(tl.float32)
        if SCALED:
            b_k *= tl.load(step + o_token, mask=m_key, other=0.0)[:, None]
        for i_head in range(GROUP):
            b_q = tl.load(q + (i_pair * GROUP + i_head) * D + o_d, mask=m_d, other=0.0)
            b_z = tl.sum(b_q[None, :] * b_k, 1)
            if CAPPED:
                b_z = soft_capped(b_z, softcap)
            b_z = tl.where(m_key, b_z, float("-inf"))
            b_top = tl.max(b_z, 0)
            b_next = tl.where(o_head == i_head, tl.maximum(b_peak, b_top), b_peak)
            b_added = tl.sum(tl.exp(b_z - b_top), 0) * tl.exp(tl.minimum(b_top - b_next, 0.0))
            b_total = b_total * tl.exp(b_peak - b_next) + tl.where(o_head == i_head, b_added, 0.0)
            b_peak = b_next
    p_out = out + (i_pair * GROUP + o_head) * num_blocks + i_program % num_blocks
    tl.store(p_out, b_peak + tl.log(tl.maximum(b_total, 1e-30)), mask=o_head < GROUP)


def estimate_options(heads: int, group: int, head_dim: int) -> dict[str, int]:
    channels = tile_channels(head_dim)
    sizes = {"G": heads, "GROUP": group, "D": head_dim, "TILE_D": channels, "TILE": _TILE_ELEMENTS // 2 // channels}
    return {**sizes, "num_warps": 4, **LAUNCH_OPTIONS}


def mass_options(shape: tuple[int, int, int], page_size: int, bits: int, scaled: bool, capped: bool) -> dict[str, int]:
    """`shape` is that of one token's queries."""
    options = estimate_options(*shape)
    options["TILE"] = min(_TILE_ELEMENTS // options["TILE_D"], triton.next_power_of_2(page_size))
    options["TILE_GROUP"] = triton.next_power_of_2(shape[1])
    return {**options, "S": page_size, "BITS": bits, "SCALED": scaled, "CAPPED": capped}


def estimates(q: Tensor, slots: Tensor, near: Tensor, moments: Moments) -> Tensor:
    tokens, heads, group, head_dim = q.shape
    num_blocks = slots.shape[1]
    out = q.new_empty((tokens, heads, num_blocks))
    options = estimate_options(heads, group, head_dim)
    grid = tokens * heads, triton.cdiv(num_blocks, options["TILE"])
    tensors = q.contiguous(), near.contiguous(), *moments.planes, slots.contiguous(), out
    with torch.cuda.device_of(q):
        estimate_kernel[grid](*tensors, 2 * math.log(moments.page_size), num_blocks, moments.capacity, **options)
    return out


def masses(q: Tensor, slots: Tensor, source: Pages | CompactKeys, softcap: float | None) -> Tensor:
    tokens, heads, group, head_dim = q.shape
    out = q.new_empty((tokens, heads, group, slots.shape[2]))
    scaled = source.planes[0].dtype == torch.int8
    planes = source.planes if source.bits else [source.planes[0], out, source.key_planes[-1]]
    options = mass_options((heads, group, head_dim), source.page_size, source.bits, scaled, softcap is not None)
    tensors = q.contiguous(), *planes, slots.contiguous(), out
    with torch.cuda.device_of(q):
        mass_kernel[(slots.numel(),)](*tensors, float(softcap or 0), slots.shape[2], source.capacity, **options)
    return out


choose_blocks = Chooser(estimates, masses)
