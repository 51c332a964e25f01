"""What a lookup is given, and what it must do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

from ..cache.layer import PagedLayer
from ..cache.page_table import PageTable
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

    Where each token looks for itself, `count` is 0, and each `takes` that many blocks. Causal steps keep a scope until
    the row is `expires` tokens long.
    """

    first_block: int
    count: int
    expires: int
    takes: int = 0


@dataclass(frozen=True)
class Span:
    """`size` tokens of one of a pass's rows, from its token `start` and the pass's query `column` on, with one scope.

    If it has `probes`, its queries at those offsets look up the scope's blocks.
    """

    row: int
    table: PageTable
    column: int
    start: int
    size: int
    role: Role
    scope: Scope
    probes: Sequence[int] = ()

    @property
    def front(self) -> int:
        """How many of its keys come before the blocks that its tokens take."""
        return self.table.front(self.scope.first_block)

    def keys(self) -> tuple[list[int], int]:
        """What its last query sees, as `PageTable.visible` gives it."""
        return self.table.visible(self.scope.first_block, self.scope.count, self.start + self.size)


@dataclass(frozen=True, eq=False)
class Wave:
    """Spans that attend in one call. The first `count` are real, and any others are padding.

    They have `lengths` keys each, in the slots of `tables` [layers, E, G or 1, P]. `columns` are their queries' places
    in the pass; None if they are all of them, in order. The host may have `known` which slots those tables hold.
    """

    members: Sequence[Span]
    count: int
    lengths: Sequence[int]
    spans: Spans
    tables: Tensor
    columns: Tensor | None
    label: object
    known: Sequence[Sequence[int]] | None

    def table_in(self, layer: PagedLayer) -> Tensor:
        return layer.fetch(self.tables[layer.place], self.label, self.known)


class Lookup(ABC):
    """Serves one pass, in which each layer attends for one wave after another. Each row brings what it `carried`."""

    @abstractmethod
    def __init__(self, carried: Sequence[Carried], waves: Sequence[Wave], inputs: Inputs) -> None: ...

    def attend(self, layer: PagedLayer, q: Tensor, wave: Wave) -> Tensor:
        """The wave's un-rotated queries [T, H, D] -> the same shape."""
        backend = choose_backend(layer.config.fattn, q)
        return backend.attend_spans(q, wave.table_in(layer), wave.spans, layer.pages, layer.geometry, layer.sink_logits)

    @abstractmethod
    def carried(self, row: int) -> Carried:
        """After the last layer."""
