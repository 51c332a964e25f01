"""What views need from the model and its tokenizer. hf/heads/finder.py provides it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Protocol

from ..search.reading import Reader
from ..view.turns import Markup


class Finder(Reader, Protocol):
    def calibrating(self, with_keys: bool) -> Iterator[None]:
        """Yields before each pass that `probe`, and `empty_keys` if that is wanted, would otherwise wait for."""

    @property
    def markup(self) -> Markup: ...

    def spell(self, ids: Sequence[int], start: int, stop: int) -> str:
        """The text that ids[start:stop] add to those before."""

    def probe(self, ids: Sequence[int]) -> Sequence[float]:
        """What each token of a short prompt gets from the last ones, in the heads that look for a request."""
