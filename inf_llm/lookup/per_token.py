"""A per-token lookup of the user's own. It takes the place of the default's choice, and all else stays as it is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from typing import ClassVar

import torch
from torch import Tensor

from ..cache.layer import PagedLayer
from ..kernels.choice import Choice, highest, masses, rank_key
from ..kernels.pages import Blocks


class TokenLookup(ABC):
    """Subclass it to choose each token's blocks. It is made with no arguments, and should keep no state."""

    is_per_token: ClassVar[bool] = True

    @abstractmethod
    def score(self, queries: Tensor, keys: Tensor, layer: int) -> Tensor:
        """A score for each token and block, [G, T, N]. Under each KV head, a token attends to its best `topk`.

        `queries` [G, T, H, D] are those of T tokens of one row, with the H query heads under each of G KV heads.
        `keys` [G, N, S, D] are the N blocks that those tokens may take. A product of the two is a logit, as it would
        be at the window's edge.
        """


@torch.no_grad()
def choose_by(lookup: TokenLookup, layer: PagedLayer, q: Tensor, near: Tensor, blocks: Blocks) -> Choice:
    """As a backend's `choose_blocks` does, for un-rotated q [T, H, D]."""
    geometry = layer.geometry
    q = geometry.rope.rotate_to(q.float(), layer.config.n_local) * geometry.scale
    q = q.unflatten(1, (geometry.kv_heads, -1))
    near = near.view(q.shape[:3])
    slots = blocks.slots.to(q.device)
    taken = slots.new_zeros(*q.shape[:2], blocks.most_taken)
    drawn = q.new_zeros(len(q), slots.shape[1])
    for (row, count, takes), tokens in _alike(blocks).items():
        (numbers,) = (slots[row, :count] >= 0).nonzero(as_tuple=True)  # A pinned block is in sight already.
        scores = _scores(lookup, layer, q[tokens], slots[row, numbers].tolist())
        best = numbers[highest(rank_key(scores, bits=12), takes).sort().values]
        taken[tokens, :, :takes] = slots[row, best]
        shares = _squared_shares(layer, q[tokens], near[tokens], slots[row, best])
        drawn[tokens] = drawn[tokens].scatter_add(1, best.flatten(1), shares.flatten(1))
    return Choice(taken, drawn)


def _alike(blocks: Blocks) -> dict[tuple[int, int, int], list[int]]:
    """The tokens that look, by their row, the number of blocks before their window, and how many they take."""
    groups = defaultdict(list)
    for token, (row, count, takes, _) in enumerate(blocks.tokens.tolist()):
        if takes:
            groups[row, count, takes].append(token)
    return groups


def _scores(lookup: TokenLookup, layer: PagedLayer, q: Tensor, slots: list[int]) -> Tensor:
    """[T, G, N]. Where a model is split over processes, the lookup is still given all heads."""
    ranks = layer.geometry.ranks
    keys = ranks.joined(layer.keys(slots).unflatten(1, (len(slots), -1)))
    scores = lookup.score(ranks.joined(q.transpose(0, 1).contiguous()), keys, layer.place)
    shape = (len(keys), len(q), len(slots))
    if not isinstance(scores, Tensor) or scores.shape != shape:
        raise ValueError(f"{type(lookup).__name__}.score must give numbers of shape {shape}")
    if scores.isnan().any():
        raise ValueError(f"{type(lookup).__name__}.score gave NaN")
    return ranks.own(scores).float().transpose(0, 1)


def _squared_shares(layer: PagedLayer, q: Tensor, near: Tensor, taken: Tensor) -> Tensor:
    """Of each token's attention, for the slots [T, G, K] that it took. A reply's sources come from these."""
    mass = masses(q, taken, layer.index or layer.pages, layer.geometry.softcap)
    total = mass.logsumexp(-1).logaddexp(near)
    return (mass - total[..., None]).exp().square().sum(2)
