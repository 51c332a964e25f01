"""What a row keeps so as to read passages again: its ids, their text, and the keys of the heads that find them."""

from __future__ import annotations

import copy
from array import array
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from ..config import AttentionConfig
from ..search.heads import Head, HeadIndex
from ..search.passages import Source
from ..search.words import SEGMENT, Postings


class Finder(Protocol):
    """What an election needs from the model and its tokenizer."""

    @property
    def heads(self) -> Sequence[Head]: ...

    @property
    def separator(self) -> Sequence[int]:
        """The ids that part two passages."""

    @property
    def special_ids(self) -> frozenset[int]: ...

    def spell(self, ids: Sequence[int], start: int, stop: int) -> str:
        """The text that ids[start:stop] add to those before."""

    def queries(self, questions: Sequence[Sequence[int]], heads: Sequence[Head]) -> list[Tensor]:
        """For each question, [heads, L, D]."""


def index_block_size(config: AttentionConfig) -> int:
    """Large blocks are scored in parts, so that a passage need not be a whole one."""
    return config.block_size if config.block_size % 32 else 32


class Transcript:
    """`index` and `texts` cover the row's first `blocks` blocks, or for `texts` the first of them.

    `sources` are the token ranges read again since the last prompt, whose `question` they answer. The next election
    is `due` at that length.
    """

    def __init__(self) -> None:
        self.index: HeadIndex | None = None
        self.blocks = 0
        self.texts: list[str] = []
        self.segments: tuple[Postings, ...] = ()  # The words of `texts`, as far as they fill whole ones.
        self.sources: tuple[Source, ...] = ()
        self.question = range(0)
        self.due: int | None = None
        self.length = 0
        self._ids = array("i")
        self._on_device: list[Tensor] = []  # Fetching a decoded id at once would make the host wait at every step.

    @property
    def ids(self) -> array[int]:
        for ids in self._on_device:
            self._ids.extend(ids.tolist())
        self._on_device = []
        return self._ids

    @property
    def nbytes(self) -> int:
        return self.length * self._ids.itemsize + (self.index.nbytes if self.index else 0)

    def extend(self, ids: Sequence[int] | Tensor) -> None:
        self.length += len(ids)
        if isinstance(ids, Tensor) and not ids.is_cpu:
            self._on_device.append(ids.clone())
        else:
            self.ids.extend(ids.tolist() if isinstance(ids, Tensor) else iter(ids))

    def fork(self) -> Transcript:
        twin = copy.copy(self)
        twin._ids, twin._on_device, twin.texts = self._ids[:], self._on_device[:], self.texts[:]
        return twin

    def keep_ids(self, length: int) -> None:
        if length < self.length:
            del self.ids[length:]
            self.length = length

    def keep_blocks(self, count: int, block_size: int) -> None:
        if self.index and count < self.blocks:
            self.index, self.blocks = self.index.head(count * block_size), count
            del self.texts[count * block_size // self.index.block_size :]
            self.segments = self.segments[: len(self.texts) // SEGMENT]
