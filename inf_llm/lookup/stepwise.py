"""Lookups that choose once for a whole step, as the paper's and a user's do."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from ..cache.layer import PagedLayer
from ..settings.config import AttentionConfig
from .base import Lookup, Role, Span, Wave


class StepwiseLookup(Lookup):
    """It puts a span's blocks into the wave's table, where they stay for the row's next steps."""

    @staticmethod
    def probes(role: Role, size: int, config: AttentionConfig) -> Sequence[int]:
        """Which queries of a step choose its blocks; none if the step retrieves nothing."""
        if role is Role.BULK and config.bulk_probes < size:
            return tuple((i + 1) * size // config.bulk_probes - 1 for i in range(config.bulk_probes))
        return range(1 if role is Role.CAUSAL else size)

    @abstractmethod
    def top_blocks(self, layer: PagedLayer, span: Span, probes: Tensor) -> Tensor:
        """Score blocks with a span's un-rotated probes [P, H, D]. Returns the best slots, [G or 1, K]."""

    def attend(self, layer: PagedLayer, q: Tensor, wave: Wave) -> Tensor:
        self.select(layer, q, wave)
        return super().attend(layer, q, wave)

    @torch.no_grad()
    def select(self, layer: PagedLayer, q: Tensor, wave: Wave) -> None:
        table = wave.tables[layer.place]
        for place, (span, own) in enumerate(zip(wave.members, q.split(list(wave.spans.sizes)), strict=True)):
            if span.probes:
                table[place, :, selected(span)] = self.top_blocks(layer, span, own[list(span.probes)]).to(table.device)


def selected(span: Span) -> slice:
    """Where its selected blocks are in its table."""
    return slice(span.table.sink_pages, span.table.sink_pages + span.scope.count)
