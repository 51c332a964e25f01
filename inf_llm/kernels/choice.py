"""Each token's choice of blocks: the torch twin of choice.c and choice_triton.py.

All stored keys are taken to lie at one far position. A block's mass is log sum exp(q.k) over its keys. Its score is
the square of its share of a head's softmax, so a head that points at something counts for more than one that spreads
thinly.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .attention import Geometry, cap
from .index import CompactKeys, Moments
from .pages import Blocks, Pages, tile_elements

_HIDDEN = -1e30
_NEVER = -(2**62)
_RANK_BITS = 8


class Stored(NamedTuple):
    """What a choice reads of one layer. Its `keys` are taken to lie `distance` tokens back."""

    keys: Pages | CompactKeys
    moments: Moments
    geometry: Geometry
    distance: int


class Choice(NamedTuple):
    """The slots [T, G, K] that each token took, in the text's order and filled up with 0.

    `scores` [T, N] has the squares of the shares of attention that the measured blocks would get, added over the heads.
    """

    taken: Tensor
    scores: Tensor


@torch.no_grad()
def choose_blocks(q: Tensor, near: Tensor, earlier: Tensor, blocks: Blocks, stored: Stored) -> Choice:
    """Un-rotated q [T, H, D]. `near` [T, H] is the mass of what each query sees anyway.

    `earlier` [T, N] has the scores that earlier layers gave, added up.
    """
    geometry = stored.geometry
    q = geometry.rope.rotate_to(q.float(), stored.distance) * geometry.scale
    q = q.unflatten(1, (geometry.kv_heads, -1))
    at_once = max(tile_elements(q.device) // 4 // (geometry.kv_heads * earlier.shape[1]), 1)
    tiles = (x.split(at_once) for x in (q, near.view(q.shape[:3]), earlier, blocks.tokens.to(q.device)))
    with torch.autocast(q.device.type, enabled=False):
        parts = [_choose(blocks, stored, *tile) for tile in zip(*tiles, strict=True)]
    return Choice(*map(torch.cat, zip(*parts, strict=True)))


def _choose(blocks: Blocks, stored: Stored, q: Tensor, near: Tensor, earlier: Tensor, tokens: Tensor) -> Choice:
    """For scaled queries [T, G, GROUP, D]."""
    rows, counts, takes, watched = tokens[:, :, None, None].unbind(1)
    slots = blocks.slots.to(q.device)[rows[:, 0, 0]]
    width = slots.shape[1]
    listed = torch.arange(width, device=q.device).expand(*q.shape[:2], -1)
    if blocks.shortlist < width:
        far = slots.masked_fill(listed[:, 0] >= counts[:, 0], -1)
        listed = _shortlist(estimates(q, far, near, stored.moments), earlier, far >= 0, blocks)
    in_window = (counts + torch.arange(blocks.most_watched, device=q.device)).expand(*listed.shape[:2], -1)
    numbers = torch.cat([listed, in_window], -1).clamp_max(width - 1)
    is_wanted = torch.cat([listed < counts, in_window < watched], -1)
    measured = slots[:, None].take_along_dim(numbers, -1).masked_fill(~is_wanted, -1)

    mass = masses(q, measured, stored.keys, stored.geometry.softcap)
    mass = mass.masked_fill(measured[:, :, None] < 0, _HIDDEN)
    candidates = slice(listed.shape[-1])
    total = mass[..., candidates].logsumexp(-1).logaddexp(near)
    scores = (mass - total[..., None]).clamp_max(0).exp().square().sum(2)
    by_block = scores.new_zeros(*scores.shape[:2], width).scatter_add_(2, numbers, scores).sum(1)

    ranks = rank_key(scores[..., candidates], _RANK_BITS).masked_fill(measured[..., candidates] < 0, _NEVER)
    is_spare = torch.arange(blocks.most_taken, device=q.device) >= takes
    # The shortlist is in the text's order. Its length stands for no block.
    places = highest(ranks, blocks.most_taken).masked_fill(is_spare, listed.shape[-1]).sort().values
    return Choice(measured.gather(-1, places.clamp_max(listed.shape[-1] - 1)).masked_fill(is_spare, 0), by_block)


def _shortlist(estimates: Tensor, earlier: Tensor, is_far: Tensor, blocks: Blocks) -> Tensor:
    """Blocks' numbers [T, G, M], in order.

    An estimate misses a block with one outstanding key. But many heads want the same block, so one find serves all.
    """
    was_scored = is_far & (earlier > 0)
    best = highest(rank_key(earlier, _RANK_BITS).masked_fill(~was_scored, _NEVER), blocks.most_passed)
    is_passed = torch.zeros_like(was_scored).scatter_(1, best, True) & was_scored
    ranks = rank_key(estimates.masked_fill(is_passed[:, None], -_HIDDEN), _RANK_BITS)
    return highest(ranks.masked_fill(~is_far[:, None], _NEVER), blocks.shortlist).sort().values


def estimates(q: Tensor, slots: Tensor, near: Tensor, moments: Moments) -> Tensor:
    """The best logit to expect of a block, over `near`, for the head to which it matters most.

    For each token's slots [T, N] -> [T, G, N].
    The largest of S normal draws lies about sqrt(2 log S) deviations above their mean.
    """
    parts = []
    at_once = max(tile_elements(q.device) // (q.shape[1] * slots.shape[1] * q.shape[3]), 1)
    for own, listed, seen in zip(q.split(at_once), slots.clamp_min(0).split(at_once), near.split(at_once), strict=True):
        means, variances = (plane[:, listed].permute(1, 0, 3, 2).float() for plane in moments.planes)
        spread = (own.square() @ variances * (2 * math.log(moments.page_size))).sqrt()
        parts.append((own @ means + spread - seen[..., None]).amax(2))
    return torch.cat(parts)


def masses(q: Tensor, slots: Tensor, source: Pages | CompactKeys, softcap: float | None) -> Tensor:
    """For slots [T, G, M] -> [T, G, GROUP, M]. For a negative slot the result is undefined."""
    parts = []
    at_once = max(tile_elements(q.device) // (slots[0].numel() * source.page_size * q.shape[3]), 1)
    for own, listed in zip(q.split(at_once), slots.clamp_min(0).split(at_once), strict=True):
        z = cap(own @ source.keys(source.address(listed), torch.float32).mT, softcap)
        parts.append(z.unflatten(-1, (-1, source.page_size)).logsumexp(-1))
    return torch.cat(parts)


def highest(ranks: Tensor, count: int) -> Tensor:
    """The places of the highest `rank_key`s, best first. Apple's topk keeps only 32 bits of each before torch 2.13."""
    return _highest_by_halves(ranks, count) if ranks.is_mps else ranks.topk(count).indices


def _highest_by_halves(ranks: Tensor, count: int) -> Tensor:
    order = (ranks & (2**31 - 1)).int().argsort(descending=True, stable=True)
    upper = (ranks >> 31).int().gather(-1, order)
    return order.gather(-1, upper.argsort(descending=True, stable=True)[..., :count])


def rank_key(scores: Tensor, bits: int) -> Tensor:
    """Distinct integers that order fp32 scores [..., N] by their leading `bits`, and ties by recency.

    Rounding noise differs between batch shapes; at full precision it would decide between identical blocks.
    """
    count = scores.shape[-1]
    magnitude = (scores.abs().view(torch.int32) >> 24 - bits).long()
    return torch.where(scores < 0, -magnitude, magnitude) * count + torch.arange(count, device=scores.device)
