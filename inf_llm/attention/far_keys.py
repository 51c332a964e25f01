"""The InfLLM paper's attention and lookup, in which all keys outside the window share one distance.

Blocks are summarised by the attention that their tokens received, which no fused kernel reports, so this path
computes its weights explicitly.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..kernels.attention import causal, logits, mix
from ..kernels.pages import Span
from .mass_lookup import rank_key
from .pool import Pool


def attend_far(q: Tensor, span: Span, pool: Pool, blocks_until: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """Attend with q [H, L, D]. Returns the output, the span's keys, and the weight [H, T] each got while near.

    Past the sinks, a far key is visible only if `blocks_until` is None or the key lies before it.
    """
    geometry, config, size = pool.geometry, pool.config, q.shape[1]
    pages, (span,) = pool.fetch([span])
    k, rope = pages.keys(span, q.dtype), geometry.rope
    visible = causal(size, span.length, q.device)
    is_near = causal(size, span.length, q.device, config.n_local)
    if blocks_until is not None:
        visible[:, blocks_until:] = is_near[:, blocks_until:]
    near = logits(rope.rotate(q, span.length - size), rope.rotate(k, 0), geometry)
    far = logits(_as_far(q, pool), k, geometry)
    weights = torch.where(is_near, near, far).masked_fill(~visible, -torch.inf).softmax(-1)
    return mix(weights, pages.values(span, q.dtype)), k, (weights.detach() * is_near).sum(1)


@dataclass(frozen=True)
class Summaries:
    """`blocks` [H, N, D] stands for the finished blocks; `received` [H, T] is the weight of the tokens after them."""

    blocks: Tensor
    received: Tensor

    @classmethod
    def empty(cls, pool: Pool) -> Summaries:
        heads, head_dim = pool.geometry.heads, pool.geometry.head_dim
        blocks = torch.zeros(heads, 0, head_dim, device=pool.device, dtype=pool.dtype)
        return cls(blocks, torch.zeros(heads, 0, device=pool.device))

    def select(self, q: Tensor, pool: Pool) -> Tensor:
        """The blocks [G, K] that best match the mean of q [H, L, D], the same for every head."""
        scores = (self.blocks.float() @ _as_far(q, pool).float().mean(1)[..., None]).sum(0)[:, 0]
        # All of fp32's bits count, as in the authors' code: real scores come within a millionth of each other.
        return rank_key(scores, bits=24).topk(pool.config.topk).indices.sort().values.expand(pool.geometry.kv_heads, -1)

    def after_step(self, keys: Tensor, received: Tensor, num_blocks: int, pool: Pool) -> Summaries:
        """Add a step's weights over the tokens in no block, whose keys are [G, T, D], and form blocks."""
        size = pool.config.block_size
        received = received + pad(self.received, (0, received.shape[1] - self.received.shape[1]))
        leaving = (num_blocks - self.blocks.shape[1]) * size
        if not leaving:
            return Summaries(self.blocks, received)
        keys = keys[:, :leaving].detach().repeat_interleave(len(received) // len(keys), 0).unflatten(1, (-1, size))
        best = received[:, :leaving].unflatten(1, (-1, size)).topk(min(pool.config.repr_topk, size)).indices
        formed = keys.take_along_dim(best[..., None], 2).mean(2)
        return Summaries(torch.cat([self.blocks, formed], 1), received[:, leaving:])


def _as_far(q: Tensor, pool: Pool) -> Tensor:
    return pool.geometry.rope.rotate_to(q, pool.config.n_local - 1, pool.config.n_local)
