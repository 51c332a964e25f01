"""What a lookup is given, and what it must do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from ..cache.layer import PagedLayer
from ..cache.page_table import PageTable
from ..config import AttentionConfig
from ..kernels.backend import choose_backend
from ..kernels.inputs import Inputs
from ..kernels.pages import Spans

# What a lookup keeps for a row between passes: by name, a tensor for each layer. They are replaced, never changed.
Carried = Mapping[str, Tensor | Sequence[Tensor]]


class Role(Enum):
    BULK = auto()  # The body of a prompt.
    QUESTION = auto()  # The end of a prompt.
    CAUSAL = auto()  # Decoding and scoring: no query influences what an earlier one sees.


@dataclass(frozen=True, eq=False)
class Scope:
    """What a step attends to: the sinks, `count` of the blocks before `first_block`, and the window from there on.

    Causal steps keep it until the row is `expires` tokens long.
    """

    first_block: int
    count: int
    expires: int


@dataclass(frozen=True)
class Span:
    """`size` tokens of one of a pass's rows, from its token `start` and the pass's query `column` on, with one scope.

    If it has `probes`, its queries at those offsets look up the scope's blocks. `age` counts the tokens from the last
    probe of the lookup before to its own last; None means that earlier scores are forgotten.
    """

    row: int
    table: PageTable
    column: int
    start: int
    size: int
    scope: Scope
    probes: Sequence[int] = ()
    age: int | None = None

    def keys(self, offset: int, gap: int) -> tuple[list[int], int]:
        """What its query at `offset` sees, as `PageTable.visible` gives it."""
        return self.table.visible(self.scope.first_block, gap, self.start + offset + 1)


Grid = Sequence[Sequence[Span]]  # [R][M]: the next M lookups of R rows, in order, with the same probes and count.


class Lookup(ABC):
    """Serves one pass, in which each layer runs the `grids` of lookups. Each row brings what it has `carried`."""

    @abstractmethod
    def __init__(self, carried: Sequence[Carried], grids: Sequence[Grid], inputs: Inputs) -> None: ...

    @staticmethod
    def probes(role: Role, size: int, config: AttentionConfig) -> Sequence[int]:
        """Which queries of a step choose its blocks; none if the step retrieves nothing."""
        if role is Role.BULK and config.bulk_probes < size:
            return tuple((i + 1) * size // config.bulk_probes - 1 for i in range(config.bulk_probes))
        return range(1 if role is Role.CAUSAL else size)

    @abstractmethod
    def top_blocks(self, layer: PagedLayer, grid: int, q: Tensor) -> Tensor:
        """Score blocks with the pass's un-rotated queries [B * L, H, D]. Returns the best slots, [R * M, G, K]."""

    def attend(self, layer: PagedLayer, q: Tensor, table: Tensor, spans: Spans, members: Sequence[Span]) -> Tensor:
        """A lookup that indexes new blocks by the attention that they get does that here."""
        backend = choose_backend(layer.config.fattn, q)
        return backend.attend_spans(q, table, spans, layer.pages, layer.geometry, layer.sink_logits)

    @abstractmethod
    def carried(self, row: int) -> Carried:
        """After the last layer."""


def rank_key(scores: Tensor, bits: int) -> Tensor:
    """Distinct integers that order fp32 scores [..., N] by their leading `bits`, and ties by recency.

    Rounding noise differs between batch shapes; at full precision it would decide between identical blocks.
    """
    count = scores.shape[-1]
    magnitude = (scores.abs().view(torch.int32) >> 24 - bits).long()
    return torch.where(scores < 0, -magnitude, magnitude) * count + torch.arange(count, device=scores.device)
