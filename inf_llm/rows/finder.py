"""What views need from the model and its tokenizer. hf/heads/finder.py provides it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Protocol

from torch import Tensor

from ..search.heads import Head, Part
from ..view.requests import Probe
from ..view.turns import Markup


class Finder(Protocol):
    @property
    def heads(self) -> Sequence[Head]: ...

    def calibrating(self) -> Iterator[None]:
        """Yields before each pass that `heads` and `probe` would otherwise have to wait for."""

    @property
    def markup(self) -> Markup: ...

    def spell(self, ids: Sequence[int], start: int, stop: int) -> str:
        """The text that ids[start:stop] add to those before."""

    def read_keys(self, texts: Sequence[Sequence[int]], lead_in: int, heads: Sequence[Head]) -> list[Part]:
        """From the lower layers alone, for all but the first `lead_in` tokens of each text."""

    def idle_queries(self, heads: Sequence[Head]) -> Tensor: ...

    def probe(self, ids: Sequence[int], heads: Sequence[Head]) -> Probe: ...
