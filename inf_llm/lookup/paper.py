"""The InfLLM paper's attention and lookup, in which all keys outside the window share one distance.

Blocks are summarised by the attention that their tokens received, which no fused kernel reports, so this path
computes its weights explicitly, a row at a time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..cache.layer import PagedLayer
from ..kernels.attention import causal, logits, mix
from ..kernels.choice import highest, rank_key
from ..kernels.inputs import Inputs
from ..kernels.pages import to_device
from ..settings.config import AttentionConfig
from .base import Carried, Role, Span, Wave
from .stepwise import StepwiseLookup

_QUERY_TILE = 64  # Few of a tile's keys are near for one query and far for another, and its weights stay in the cache.


class PaperLookup(StepwiseLookup):
    """A row carries its blocks' `summaries` [H, N, D], and the weight [H, T] that the tokens after them `received`."""

    def __init__(self, carried: Sequence[Carried], waves: Sequence[Wave], inputs: Inputs) -> None:
        self._carried = carried
        self._after: defaultdict[int, dict[int, tuple[int, Tensor, Tensor]]] = defaultdict(dict)  # By row and layer.

    @staticmethod
    def probes(role: Role, size: int, config: AttentionConfig) -> Sequence[int]:
        return range(1 if role is Role.CAUSAL else size)

    def top_blocks(self, layer: PagedLayer, span: Span, probes: Tensor) -> Tensor:
        """The blocks that best match the probes' mean query, the same for every head."""
        probe = _as_far(probes, layer).float().mean(0)
        scores = (self._before(span, layer)[0].float() @ probe[..., None]).sum(0)[:, 0]
        scores = layer.geometry.ranks.sum(scores)
        # All of fp32's bits count, as in the authors' code: real scores come within a millionth of each other.
        blocks = highest(rank_key(scores, bits=24), layer.config.topk).sort().values
        return to_device(span.table.blocks(len(scores)), probes.device)[blocks][None]

    def attend(self, layer: PagedLayer, q: Tensor, wave: Wave) -> Tensor:
        self.select(layer, q, wave)
        spans = wave.spans
        outputs = []
        for span, own, slots, length in zip(
            wave.members, q.split(list(spans.sizes)), wave.table_in(layer), spans.lengths, strict=True
        ):
            address = layer.pages.address(slots)
            tokens = slice(spans.skip, spans.skip + length)
            k = layer.pages.keys(address, q.dtype)[:, tokens]
            v = layer.pages.values(address, q.dtype)[:, tokens]
            out, received = _attend(own.transpose(0, 1), k, v, layer)
            outputs.append(out.transpose(0, 1))
            if layer.config.topk:
                self._index(span, layer, k.detach(), received)
        return torch.cat(outputs)

    def carried(self, row: int) -> Carried:
        if not self._after[row]:
            return self._carried[row]
        _, summaries, received = zip(*self._after[row].values(), strict=True)
        return {"summaries": summaries, "received": received}

    def _index(self, span: Span, layer: PagedLayer, keys: Tensor, weights: Tensor) -> None:
        """Add a span's weights over its keys [G, T, D], and summarise the blocks that have left the window."""
        summaries, received = self._before(span, layer)
        config = layer.config
        size = config.block_size
        stop = span.start + span.size
        loose = max(stop - config.n_init - summaries.shape[1] * size, 0)  # Tokens that are in no block yet.
        keys, weights = (x[:, x.shape[1] - loose :] for x in (keys, weights))
        received = weights + pad(received, (0, loose - received.shape[1]))
        if leaving := (config.blocks_at(stop) - summaries.shape[1]) * size:
            keys = keys[:, :leaving].repeat_interleave(len(received) // len(keys), 0).unflatten(1, (-1, size))
            best = received[:, :leaving].unflatten(1, (-1, size)).topk(min(config.repr_topk, size)).indices
            summaries = torch.cat([summaries, keys.take_along_dim(best[..., None], 2).mean(2)], 1)
        self._after[span.row][layer.place] = stop, summaries, received[:, leaving:]

    def _before(self, span: Span, layer: PagedLayer) -> tuple[Tensor, Tensor]:
        after = self._after[span.row].get(layer.place)
        carried = self._carried[span.row]
        geometry = layer.geometry
        if after and after[0] == span.start:  # Not so in a layer that runs again for its gradients.
            return after[1:]
        if span.start:
            return carried["summaries"][layer.place].to(layer.device), carried["received"][layer.place].to(layer.device)
        summaries = torch.zeros(geometry.heads, 0, geometry.head_dim, device=layer.device, dtype=layer.dtype)
        return summaries, torch.zeros(geometry.heads, 0, dtype=torch.float32, device=layer.device)


def _attend(q: Tensor, k: Tensor, v: Tensor, layer: PagedLayer) -> tuple[Tensor, Tensor]:
    """Un-rotated q [H, L, D] and k, v [G, T, D] -> the output, and the weight [H, T] that each key received as near."""
    geometry, config = layer.geometry, layer.config
    length = k.shape[1]
    past = length - q.shape[1]
    near_q, near_k, far_q = geometry.rope.rotate(q, past), geometry.rope.rotate(k, 0), _as_far(q, layer)
    received = torch.zeros(len(q), length, dtype=torch.float32, device=q.device)
    outputs = []
    for first in range(0, q.shape[1], _QUERY_TILE):
        own = slice(first, first + _QUERY_TILE)
        stop = min(past + own.stop, length)
        size = stop - past - first
        near = slice(max(past + first - config.n_local + 1, 0), stop)
        # Past the sinks, LM-Infinite sees no far key.
        far = slice(0, min(max(stop - config.n_local, 0), length if config.topk else config.n_init))
        is_near = causal(size, stop, q.device, config.n_local)
        is_far = causal(size, stop, q.device) & ~is_near
        parts = [
            logits(near_q[:, own], near_k[:, near], geometry).add_(torch.where(is_near[:, near], 0, -torch.inf)),
            logits(far_q[:, own], k[:, far], geometry).add_(torch.where(is_far[:, far], 0, -torch.inf)),
        ]
        if layer.sink_logits is not None:
            parts.append(layer.sink_logits[:, None, None].expand(-1, size, 1))
        values = torch.cat([v[:, near], v[:, far]], 1)
        weights = torch.cat(parts, -1).softmax(-1)[..., : values.shape[1]]
        outputs.append(mix(weights, values))
        received[:, near] += weights[..., : stop - near.start].detach().sum(1)
    return torch.cat(outputs, 1), received


def _as_far(q: Tensor, layer: PagedLayer) -> Tensor:
    return layer.geometry.rope.rotate_to(q, layer.config.n_local - 1)
