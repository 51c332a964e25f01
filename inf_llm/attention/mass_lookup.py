"""The default lookup: retrieve the blocks that would draw the most attention."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..kernels.attention import logits
from ..kernels.backend import choose_backend
from .page_table import PageTable
from .steps import Role

_HALF_LIFE = 32  # Tokens after which a query's vote counts half.
# A block scores at least this share of its neighbour's. So a clear winner is read with its surroundings, and these
# crowd out the lesser matches that a model would mistake for it.
_NEIGHBOUR_SHARE = 0.85


class Tally:
    """One row's votes, summed over the layers that a forward pass has been through.

    A few heads do a model's retrieval. Passing their votes up lets later layers see what they found.
    """

    def __init__(self) -> None:
        self._sums: dict[int, dict[int, Tensor]] = {}

    def add(self, position: int, layer: int, votes: Tensor) -> Tensor:
        """The sum up to `layer`. Adding a layer again gives the same, as gradient checkpointing needs."""
        sums = self._sums.setdefault(position, {})
        below = max((other for other in sums if other < layer), default=None)
        sums[layer] = votes if below is None else votes + sums[below].to(votes.device)
        return sums[layer]


@dataclass(frozen=True)
class Votes:
    """Each KV head's interest in each block, [G, N], as of the token at `position`."""

    blocks: Tensor
    position: int


def cast_votes(table: PageTable, q: Tensor, role: Role, num_blocks: int, earlier: Votes | None) -> Votes:
    """Let a step's queries [H, L, D] vote with the square of the share of attention that each block would get.

    Most queries spread their attention thinly, and in a plain sum they would drown the few that point at
    something. Hence the square, and hence a block counts its strongest recent vote and not their total.
    """
    pool, size = table.pool, q.shape[1]
    geometry, config = pool.geometry, pool.config
    voters = torch.arange(1 if role is Role.CAUSAL else size, device=q.device)
    if role is Role.BULK and config.bulk_probes < size:
        voters = (voters[: config.bulk_probes] + 1) * size // config.bulk_probes - 1
    q = q[:, voters]

    # Sinks and window count in the normaliser, so a head that only looks nearby abstains.
    pages, (span,) = pool.fetch([table.span(num_blocks, None)])
    positions = voters + span.length - size
    nearby = geometry.rope.rotate(pages.keys(span, q.dtype), 0)
    near = logits(geometry.rope.rotate_to(q, positions, span.length), nearby, geometry)
    near.masked_fill_(torch.arange(span.length, device=q.device) > positions[:, None], -torch.inf)

    far_q = geometry.rope.rotate_to(q, config.n_local, config.n_local + 1) * geometry.scale
    far = choose_backend(config.fattn, q).block_mass(
        far_q.reshape(geometry.kv_heads, -1, geometry.head_dim),
        pool.index or pool.pages,
        table.block_slots(num_blocks),
        geometry.softcap,
    )
    shares = torch.cat([far, near.logsumexp(-1).view(geometry.kv_heads, -1, 1)], -1).softmax(-1)
    by_voter = shares[..., :-1].square().unflatten(1, (-1, len(voters))).sum(1)
    votes = (by_voter * 0.5 ** ((voters[-1] - voters)[:, None] / _HALF_LIFE)).amax(1)
    position = table.length - (size if role is Role.CAUSAL else 1)
    if earlier is not None:
        faded = earlier.blocks * 0.5 ** ((position - earlier.position) / _HALF_LIFE)
        votes = torch.maximum(votes, pad(faded, (0, num_blocks - faded.shape[1])))
    return Votes(votes, position)


def elect(votes: Tensor, count: int) -> Tensor:
    """The best blocks [G, count]. Runs of adjacent blocks stay in order, and better runs come nearer the window."""
    reach = count // 2
    fading = _NEIGHBOUR_SHARE ** torch.arange(-reach, reach + 1, device=votes.device).abs()
    rank = rank_key((pad(votes, (reach, reach)).unfold(1, len(fading), 1) * fading).amax(-1), bits=8)
    blocks = rank.topk(count).indices.sort().values
    run = pad((blocks.diff() > 1).cumsum(1), (1, 0))
    best_of_run = torch.zeros_like(blocks).scatter_reduce_(1, run, rank.gather(1, blocks), "amax")
    return blocks.gather(1, best_of_run.gather(1, run).argsort(dim=1, stable=True))


def rank_key(scores: Tensor, bits: int) -> Tensor:
    """Distinct integers that order fp32 scores [..., N] by their leading `bits`, and ties by recency.

    Rounding noise differs between batch shapes; at full precision it would decide between identical blocks.
    """
    count = scores.shape[-1]
    magnitude = (scores.abs().view(torch.int32) >> 24 - bits).long()
    return torch.where(scores < 0, -magnitude, magnitude) * count + torch.arange(count, device=scores.device)
