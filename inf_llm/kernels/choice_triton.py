"""Each token's choice of blocks, in four kernels: estimate, shortlist, measure, take. Its twin is choice.py.

Prefixes are as in spans_triton.py. A pair is one token and one KV head.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .choice import Choice, Stored
from .pages import Blocks
from .ranking_triton import TOP_RANK, keep_highest, rank_of
from .spans_triton import LAUNCH_OPTIONS, soft_capped, tile_channels

_TILE_ELEMENTS = 4096  # Of keys or moments. With four warps they stay in registers.
SHORTLIST_OPTIONS = {"TILE": 2048, "num_warps": 8, **LAUNCH_OPTIONS}


@triton.jit(do_not_specialize=["width", "capacity"])
def estimate_kernel(
    q: tl.tensor,  # [T, G, GROUP, D], un-rotated
    cos: tl.tensor,  # [D], of the distance at which all blocks are taken to lie
    sin: tl.tensor,
    near: tl.tensor,  # [T, G, GROUP]
    earlier: tl.tensor,  # [T, width]
    means: tl.tensor,  # [G, capacity, D]
    variances: tl.tensor,
    slots: tl.tensor,  # [R, width]
    tokens: tl.tensor,  # [T, 4]: row, count, takes, watched
    turned: tl.tensor,  # Out: q, rotated and scaled
    ranks: tl.tensor,  # Out: [T, G, 2, width], by the estimate and by earlier layers
    scores: tl.tensor,  # Out: [T, G, width] of zeros
    scale: tl.tensor,
    reach: tl.tensor,
    width: tl.tensor,
    capacity: tl.tensor,
    G: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    TILE_D: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program ranks a tile of blocks for one pair, by the best logit to expect of each."""
    i_pair = tl.program_id(0).to(tl.int64)
    i_token = i_pair // G
    o_block = tl.program_id(1) * TILE + tl.arange(0, TILE)
    o_d = tl.arange(0, TILE_D)
    m_d = o_d < D
    m_block = o_block < width
    p_slots = slots + tl.load(tokens + 4 * i_token) * width
    b_slot = tl.load(p_slots + o_block, mask=m_block & (o_block < tl.load(tokens + 4 * i_token + 1)), other=-1)
    o_moment = (i_pair % G * capacity + b_slot)[:, None] * D + o_d[None, :]
    m_tile = (b_slot >= 0)[:, None] & m_d[None, :]
    b_mean = tl.load(means + o_moment, mask=m_tile, other=0.0).to(tl.float32)
    b_variance = tl.load(variances + o_moment, mask=m_tile, other=0.0).to(tl.float32)
    b_cos = tl.load(cos + o_d, mask=m_d, other=0.0)
    b_sin = tl.load(sin + o_d, mask=m_d, other=0.0)

    b_best = tl.full([TILE], float("-inf"), tl.float32)
    for i_head in range(GROUP):
        i_q = (i_pair * GROUP + i_head) * D
        b_own = tl.load(q + i_q + o_d, mask=m_d, other=0.0).to(tl.float32)
        b_partner = tl.load(q + i_q + (o_d + D // 2) % D, mask=m_d, other=0.0).to(tl.float32)
        b_q = (b_own * b_cos + b_partner * b_sin) * scale
        if tl.program_id(1) == 0:
            tl.store(turned + i_q + o_d, b_q, mask=m_d)
        b_spread = tl.sqrt(tl.sum((b_q * b_q)[None, :] * b_variance, 1) * reach)
        b_logit = tl.sum(b_q[None, :] * b_mean, 1) + b_spread
        b_best = tl.maximum(b_best, b_logit - tl.load(near + i_pair * GROUP + i_head))

    b_earlier = tl.load(earlier + i_token * width + o_block, mask=m_block, other=0.0)
    p_ranks = ranks + i_pair * 2 * width + o_block
    tl.store(p_ranks, rank_of(b_best, b_slot >= 0), mask=m_block)
    tl.store(p_ranks + width, rank_of(b_earlier, (b_slot >= 0) & (b_earlier > 0)), mask=m_block)
    tl.store(scores + i_pair * width + o_block, 0.0, mask=m_block)


@triton.jit(do_not_specialize=["width", "listed", "passed", "measured"])
def shortlist_kernel(
    ranks: tl.tensor,  # [T, G, 2, width]
    slots: tl.tensor,  # [R, width]
    tokens: tl.tensor,  # [T, 4]
    places: tl.tensor,  # [T, G, measured], to work in
    numbers: tl.tensor,  # Out: [T, G, measured], the `listed` blocks in order and then the watched ones
    to_measure: tl.tensor,  # Out: their slots, or -1
    width: tl.tensor,
    listed: tl.tensor,
    passed: tl.tensor,
    measured: tl.tensor,
    G: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program serves one pair. The blocks that earlier layers scored best go to the top of its ranks."""
    i_pair = tl.program_id(0).to(tl.int64)
    p_token = tokens + 4 * (i_pair // G)
    p_ranks = ranks + i_pair * 2 * width
    p_places = places + i_pair * measured
    count = keep_highest(p_ranks + width, width, passed, p_places, TILE)
    for i_first in range(0, passed, 256):
        o_passed = i_first + tl.arange(0, 256)
        m_passed = o_passed < count
        tl.store(p_ranks + tl.load(p_places + o_passed, mask=m_passed, other=0), TOP_RANK, mask=m_passed)

    count = keep_highest(p_ranks, width, listed, p_places, TILE)
    for i_first in range(0, measured, 256):
        o_entry = i_first + tl.arange(0, 256)
        b_in_window = tl.load(p_token + 1).to(tl.int32) + o_entry - listed
        m_watched = (o_entry >= listed) & (o_entry < measured) & (b_in_window < tl.load(p_token + 3))
        b_number = tl.where(m_watched, b_in_window, tl.load(p_places + o_entry, mask=o_entry < count, other=0))
        m_wanted = ((o_entry < count) | m_watched) & (b_number < width)
        b_slot = tl.load(slots + tl.load(p_token) * width + b_number, mask=m_wanted, other=-1)
        tl.store(numbers + i_pair * measured + o_entry, b_number, mask=o_entry < measured)
        tl.store(to_measure + i_pair * measured + o_entry, b_slot, mask=o_entry < measured)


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


@triton.jit(do_not_specialize=["width", "listed", "measured", "most_taken"])
def take_kernel(
    masses: tl.tensor,  # [T, G, GROUP, measured]
    near: tl.tensor,  # [T, G, GROUP]
    numbers: tl.tensor,  # [T, G, measured]
    slots: tl.tensor,  # The same
    tokens: tl.tensor,  # [T, 4]
    ranks: tl.tensor,  # [T, G, 2, width], to work in
    places: tl.tensor,  # [T, G, measured], to work in
    scores: tl.tensor,  # Out: [T, G, width]
    taken: tl.tensor,  # Out: [T, G, most_taken]
    width: tl.tensor,
    listed: tl.tensor,
    measured: tl.tensor,
    most_taken: tl.tensor,
    G: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program serves one pair. A block's score is the square of its share of attention, added over the heads."""
    i_pair = tl.program_id(0).to(tl.int64)
    o_head = tl.arange(0, TILE_GROUP)
    m_head = o_head < GROUP
    p_masses = masses + (i_pair * GROUP + o_head)[:, None] * measured
    p_slots = slots + i_pair * measured
    p_ranks = ranks + i_pair * 2 * width
    p_places = places + i_pair * measured

    b_peak = tl.load(near + i_pair * GROUP + o_head, mask=m_head, other=0.0)
    b_sum = tl.full([TILE_GROUP], 1.0, tl.float32)
    for i_first in range(0, listed, TILE):
        o_entry = i_first + tl.arange(0, TILE)
        m_entry = tl.load(p_slots + o_entry, mask=o_entry < listed, other=-1) >= 0
        b_mass = tl.load(p_masses + o_entry[None, :], mask=m_head[:, None] & m_entry[None, :], other=-1e30)
        b_next = tl.maximum(b_peak, tl.max(b_mass, 1))
        b_sum = b_sum * tl.exp(b_peak - b_next) + tl.sum(tl.exp(b_mass - b_next[:, None]), 1)
        b_peak = b_next
    b_total = b_peak + tl.log(b_sum)

    for i_first in range(0, measured, TILE):
        o_entry = i_first + tl.arange(0, TILE)
        m_entry = tl.load(p_slots + o_entry, mask=o_entry < measured, other=-1) >= 0
        b_mass = tl.load(p_masses + o_entry[None, :], mask=m_head[:, None] & m_entry[None, :], other=-1e30)
        b_share = tl.exp(tl.minimum(b_mass - b_total[:, None], 0.0))
        b_score = tl.sum(b_share * b_share, 0)
        b_number = tl.load(numbers + i_pair * measured + o_entry, mask=m_entry, other=0)
        tl.store(scores + i_pair * width + b_number, b_score, mask=m_entry)
        tl.store(p_ranks + o_entry, rank_of(b_score, m_entry), mask=o_entry < listed)

    takes = tl.load(tokens + 4 * (i_pair // G) + 2).to(tl.int32)
    count = keep_highest(p_ranks, listed, takes, p_places, TILE)
    for i_first in range(0, most_taken, TILE):
        o_entry = i_first + tl.arange(0, TILE)
        b_place = tl.load(p_places + o_entry, mask=o_entry < count, other=0)
        b_slot = tl.load(p_slots + b_place, mask=o_entry < count, other=0)
        tl.store(taken + i_pair * most_taken + o_entry, b_slot, mask=o_entry < most_taken)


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


def take_options(heads: int, group: int) -> dict[str, int]:
    sizes = {"G": heads, "GROUP": group, "TILE_GROUP": triton.next_power_of_2(group), "TILE": 256}
    return {**sizes, "num_warps": 4, **LAUNCH_OPTIONS}


def choose_blocks(q: Tensor, near: Tensor, earlier: Tensor, blocks: Blocks, stored: Stored) -> Choice:
    geometry, moments = stored.geometry, stored.moments
    heads = geometry.kv_heads
    shape = heads, geometry.heads // heads, geometry.head_dim
    slots, tokens = blocks.slots.to(q.device), blocks.tokens.to(q.device)
    width = slots.shape[1]
    listed = min(blocks.shortlist, width)
    measured = listed + blocks.most_watched
    pairs = len(q) * heads
    near = near.contiguous()

    def for_each_pair(dtype: torch.dtype, *sizes: int) -> Tensor:
        return q.new_empty((len(q), heads, *sizes), dtype=dtype)

    turned = for_each_pair(torch.float32, *shape[1:])
    ranks = for_each_pair(torch.int32, 2, width)
    scores = for_each_pair(torch.float32, width)
    places = for_each_pair(torch.int32, measured)
    numbers = for_each_pair(torch.int32, measured)
    to_measure = for_each_pair(torch.long, measured)
    taken = for_each_pair(torch.long, blocks.most_taken)

    with torch.cuda.device_of(q):
        options = estimate_options(*shape)
        angles = geometry.rope.angles(stored.distance, stored.distance + 1, near)
        given = q.contiguous(), *angles, near, earlier.contiguous(), *moments.planes, slots, tokens
        constants = float(geometry.scale), 2 * math.log(moments.page_size), width, moments.capacity
        estimate_kernel[pairs, triton.cdiv(width, options["TILE"])](
            *given, turned, ranks, scores, *constants, **options
        )

        sizes = width, listed, min(blocks.most_passed, listed), measured
        shortlist_kernel[(pairs,)](
            ranks, slots, tokens, places, numbers, to_measure, *sizes, heads, **SHORTLIST_OPTIONS
        )

        given = _masses(turned, to_measure, stored), near, numbers, to_measure, tokens
        sizes = width, listed, measured, blocks.most_taken
        take_kernel[(pairs,)](*given, ranks, places, scores, taken, *sizes, **take_options(*shape[:2]))
    return Choice(taken, scores.sum(1))


def _masses(q: Tensor, slots: Tensor, stored: Stored) -> Tensor:
    source, softcap = stored.keys, stored.geometry.softcap
    tokens, heads, group, head_dim = q.shape
    out = q.new_empty((tokens, heads, group, slots.shape[2]))
    scaled = source.planes[0].dtype == torch.int8
    planes = source.planes if source.bits else [source.planes[0], out, source.key_planes[-1]]
    options = mass_options((heads, group, head_dim), source.page_size, source.bits, scaled, softcap is not None)
    numbers = float(softcap or 0), slots.shape[2], source.capacity
    mass_kernel[(slots.numel(),)](q, *planes, slots, out, *numbers, **options)
    return out
