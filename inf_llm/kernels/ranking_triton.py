"""The highest of many scores, inside a kernel and without a sort. Its twins are `rank_key` and `highest` in choice.py.

A rank has 16 bits, so two histograms of a byte each find the lowest rank that is kept. Rank 0 is never kept.
"""

from __future__ import annotations

import triton
import triton.language as tl

TOP_RANK = tl.constexpr(2**16 - 1)


@triton.jit
def rank_of(b_score: tl.tensor, m_counts: tl.tensor) -> tl.tensor:
    """From the sign, the exponent and the leading 8 bits of an fp32 score."""
    b_magnitude = (b_score.to(tl.int32, bitcast=True) >> 16) & 0x7FFF
    return tl.where(m_counts, 2**15 + tl.where(b_score < 0, -b_magnitude, b_magnitude), 0)


@triton.jit
def _lowest_byte_kept(b_histogram: tl.tensor, room: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """And how many lie above it. What bin 0 holds makes no difference."""
    o_byte = tl.arange(0, 256)
    b_at_least = tl.sum(b_histogram, 0) - tl.cumsum(b_histogram, 0) + b_histogram
    i_byte = tl.max(tl.where(b_at_least >= room, o_byte, 0), 0)
    return i_byte, tl.sum(tl.where(o_byte > i_byte, b_histogram, 0), 0)


@triton.jit
def keep_highest(
    ranks: tl.tensor, size: tl.tensor, room: tl.tensor, places: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Write the places of up to `room` of the highest `ranks` in order, and count them. A tie goes to the later.

    The program's threads wait for one another at both ends, so the caller may write the ranks and read the places.
    """
    tl.debug_barrier()
    o_tile = tl.arange(0, TILE)
    b_histogram = tl.zeros([256], tl.int32)
    for i_first in range(0, size, TILE):
        b_rank = tl.load(ranks + i_first + o_tile, mask=i_first + o_tile < size, other=0)
        b_histogram += tl.histogram(b_rank >> 8, 256)
    i_high, above_high = _lowest_byte_kept(b_histogram, room)

    b_histogram = tl.zeros([256], tl.int32)
    for i_first in range(0, size, TILE):
        b_rank = tl.load(ranks + i_first + o_tile, mask=i_first + o_tile < size, other=0)
        b_histogram += tl.histogram(tl.where(b_rank >> 8 == i_high, b_rank & 255, 0), 256)
    i_low, above_low = _lowest_byte_kept(b_histogram, room - above_high)

    lowest = i_high * 256 + i_low
    ties_left = tl.where(lowest > 0, room - above_high - above_low, 0)
    count = above_high + above_low + ties_left
    unwritten = count
    for i_first in range(0, size, TILE):  # From the end backwards.
        o_place = size - 1 - i_first - o_tile
        b_rank = tl.load(ranks + o_place, mask=o_place >= 0, other=0)
        b_ties = (b_rank == lowest).to(tl.int32)
        b_kept = ((b_rank > lowest) | ((b_ties > 0) & (tl.cumsum(b_ties, 0) <= ties_left))).to(tl.int32)
        tl.store(places + unwritten - tl.cumsum(b_kept, 0), o_place, mask=b_kept > 0)
        ties_left -= tl.sum(b_ties, 0)
        unwritten -= tl.sum(b_kept, 0)
    tl.debug_barrier()
    return count
