"""The index of a text: its words, and the keys of a few heads, for each block of its tokens."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch
from torch import Tensor

from ..kernels.attention import Geometry
from ..storage.tensor_file import from_text, to_text
from .heads import BLOCK_SIZE, Head, HeadIndex
from .words import Words


@dataclass(frozen=True)
class TextIndex:
    """Block i is `text[edges[i] : edges[i + 1]]`. Joined texts meet at `breaks`, which no passage crosses.

    It is never changed, so the forks of a row share it. `known` are the words of its first blocks, or of all.
    """

    text: str = ""
    edges: Sequence[int] = (0,)
    breaks: Sequence[int] = (0, 0)
    keys: HeadIndex = field(default_factory=HeadIndex)
    known: Words = field(default_factory=Words)

    @property
    def num_blocks(self) -> int:
        return len(self.edges) - 1

    @property
    def nbytes(self) -> int:
        return len(self.text) + self.words.nbytes + self.keys.nbytes

    @functools.cached_property
    def words(self) -> Words:
        return self.known if self.known.num_blocks == self.num_blocks else self.known.covering(self.text, self.edges)

    def with_blocks(self, texts: Sequence[str]) -> TextIndex:
        added = accumulate(map(len, texts), initial=len(self.text))
        return self._with_text("".join([self.text, *texts]), [*self.edges[:-1], *added], self.keys)

    def with_keys(self, keys: HeadIndex) -> TextIndex:
        return replace(self, keys=keys, known=self.words)

    def head(self, blocks: int) -> TextIndex:
        """Its first blocks."""
        keys = self.keys.head(blocks)
        if blocks >= self.num_blocks:
            return self.with_keys(keys)
        return self._with_text(self.text[: self.edges[blocks]], self.edges[: blocks + 1], keys)

    def _with_text(self, text: str, edges: Sequence[int], keys: HeadIndex) -> TextIndex:
        return TextIndex(text, edges, (0, len(text)), keys, self.words.covering(text, edges))

    @classmethod
    def join(cls, parts: Sequence[TextIndex]) -> TextIndex:
        offsets = list(accumulate((len(part.text) for part in parts), initial=0))
        placed = list(zip(offsets, parts, strict=False))
        return cls(
            "".join(part.text for part in parts),
            [offset + edge for offset, part in placed for edge in part.edges[:-1]] + offsets[-1:],
            [offset + at for offset, part in placed for at in part.breaks[:-1]] + offsets[-1:],
            parts[0].keys.with_parts(*(each for part in parts[1:] for each in part.keys.parts)),
        )

    def export(self) -> dict[str, Tensor]:
        places = {"edges": torch.tensor(self.edges), "breaks": torch.tensor(self.breaks)}
        return {"text": from_text(self.text), **self.keys.export(), **places}

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor], heads: Sequence[Head], layers: Sequence[Geometry]) -> TextIndex:
        text = to_text(tensors["text"])
        edges = tensors["edges"].long().tolist()
        breaks = tensors["breaks"].long().tolist()
        if not all(at == sorted(at) and (at[0], at[-1]) == (0, len(text)) for at in (edges, breaks)):
            raise ValueError("its index does not fit its text")
        tokens = (len(edges) - 1) * BLOCK_SIZE
        keys = HeadIndex.empty(heads, layers).restored(tensors["keys"], tensors["scales"], tokens, layers)
        return cls(text, edges, breaks, keys)
