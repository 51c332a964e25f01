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
from ..config import AttentionConfig
from ..kernels.attention import causal, logits, mix
from ..kernels.inputs import Inputs
from ..kernels.pages import Spans, to_device
from .base import Ballot, Lookup, Notes, Role, Span, rank_key


class PaperLookup(Lookup):
    """Its notes are the blocks' `summaries` [H, N, D], and the weight [H, T] that the tokens after them `received`."""

    def __init__(self, notes: Sequence[Notes], ballots: Sequence[Ballot], inputs: Inputs) -> None:
        self._notes, self._ballots = notes, ballots
        self._after: defaultdict[int, dict[int, tuple[int, Tensor, Tensor]]] = defaultdict(dict)  # By row and layer.

    @staticmethod
    def voters(role: Role, size: int, config: AttentionConfig) -> Sequence[int]:
        return range(1 if role is Role.CAUSAL else size)

    def elect(self, layer: PagedLayer, ballot: int, q: Tensor) -> Tensor:
        """The blocks that best match the voters' mean query, the same for every head."""
        slots = []
        for (span,) in self._ballots[ballot]:
            probe = _as_far(q[span.column : span.column + len(span.voters)], layer).float().mean(0)
            scores = (self._before(span, layer)[0].float() @ probe[..., None]).sum(0)[:, 0]
            scores = layer.geometry.ranks.sum(scores)
            # All of fp32's bits count, as in the authors' code: real scores come within a millionth of each other.
            blocks = rank_key(scores, bits=24).topk(layer.config.topk).indices.sort().values
            slots.append(to_device(span.table.blocks(len(scores)), q.device)[blocks])
        return torch.stack(slots)[:, None]

    def attend(self, layer: PagedLayer, q: Tensor, table: Tensor, spans: Spans, members: Sequence[Span]) -> Tensor:
        geometry, config, outputs = layer.geometry, layer.config, []
        for span, own, slots, length in zip(members, q.split(list(spans.sizes)), table, spans.lengths, strict=True):
            own, address, tokens = (
                own.transpose(0, 1),
                layer.pages.address(slots),
                slice(spans.skip, spans.skip + length),
            )
            k, v = layer.pages.keys(address, q.dtype)[:, tokens], layer.pages.values(address, q.dtype)[:, tokens]
            visible, is_near = causal(span.size, length, q.device), causal(span.size, length, q.device, config.n_local)
            if not config.topk:  # Past the sinks, LM-Infinite sees no far key.
                visible[:, config.n_init :] = is_near[:, config.n_init :]
            near = logits(geometry.rope.rotate(own, length - span.size), geometry.rope.rotate(k, 0), geometry)
            weights = torch.where(is_near, near, logits(_as_far(own, layer), k, geometry))
            weights = weights.masked_fill(~visible, -torch.inf)
            if layer.sink_logits is not None:
                weights = torch.cat([weights, layer.sink_logits[:, None, None].expand(-1, span.size, 1)], -1)
            weights = weights.softmax(-1)[..., :length]
            outputs.append(mix(weights, v).transpose(0, 1))
            if config.topk:
                self._index(span, layer, k.detach(), (weights.detach() * is_near).sum(1))
        return torch.cat(outputs)

    def notes(self, row: int) -> Notes:
        if not self._after[row]:
            return self._notes[row]
        _, summaries, received = zip(*self._after[row].values(), strict=True)
        return {"summaries": summaries, "received": received}

    def _index(self, span: Span, layer: PagedLayer, keys: Tensor, weights: Tensor) -> None:
        """Add a span's weights over its keys [G, T, D], and summarise the blocks that have left the window."""
        (summaries, received), config, stop = self._before(span, layer), layer.config, span.start + span.size
        size, loose = config.block_size, max(stop - config.n_init - summaries.shape[1] * config.block_size, 0)
        keys, weights = (x[:, x.shape[1] - loose :] for x in (keys, weights))
        received = weights + pad(received, (0, loose - received.shape[1]))
        if leaving := (config.blocks_at(stop) - summaries.shape[1]) * size:
            keys = keys[:, :leaving].repeat_interleave(len(received) // len(keys), 0).unflatten(1, (-1, size))
            best = received[:, :leaving].unflatten(1, (-1, size)).topk(min(config.repr_topk, size)).indices
            summaries = torch.cat([summaries, keys.take_along_dim(best[..., None], 2).mean(2)], 1)
        self._after[span.row][layer.place] = stop, summaries, received[:, leaving:]

    def _before(self, span: Span, layer: PagedLayer) -> tuple[Tensor, Tensor]:
        after, notes, geometry = self._after[span.row].get(layer.place), self._notes[span.row], layer.geometry
        if after and after[0] == span.start:  # Not so in a layer that runs again for its gradients.
            return after[1:]
        if span.start:
            return notes["summaries"][layer.place].to(layer.device), notes["received"][layer.place].to(layer.device)
        summaries = torch.zeros(geometry.heads, 0, geometry.head_dim, device=layer.device, dtype=layer.dtype)
        return summaries, torch.zeros(geometry.heads, 0, dtype=torch.float32, device=layer.device)


def _as_far(q: Tensor, layer: PagedLayer) -> Tensor:
    return layer.geometry.rope.rotate_to(q, layer.config.n_local - 1)
