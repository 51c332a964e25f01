"""The index of a text: its words, and the keys of a few heads, for each block of its tokens."""

from __future__ import annotations

import functools
from array import array
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, pairwise

import torch
from torch import Tensor

from ..kernels.attention import Geometry
from ..storage.tensor_file import from_text, to_text
from .heads import BLOCK_SIZE, Head, HeadKeys, Part
from .words import Words

SAMPLE = 2  # Blocks that are read together when a text is skimmed.


@dataclass(frozen=True)
class TextIndex:
    """Block i is `text[edges[i] : edges[i + 1]]`. Joined texts meet at `breaks`, which no passage crosses.

    It is never changed, so the forks of a row share it. `known` are the words of its first blocks, or of all.
    A text that is skimmed has `keys` for no block, and keeps those of the `samples` that have been read for a query.
    """

    text: str = ""
    edges: Sequence[int] = (0,)
    breaks: Sequence[int] = (0, 0)
    keys: HeadKeys = field(default_factory=HeadKeys)
    known: Words = field(default_factory=Words)
    samples: Mapping[int, Part] = field(default_factory=dict)

    @property
    def num_blocks(self) -> int:
        return len(self.edges) - 1

    @property
    def nbytes(self) -> int:
        samples = sum(keys.nbytes + scales.nbytes for keys, scales in self.samples.values())
        return len(self.text) + self.words.nbytes + self.keys.nbytes + samples

    @property
    def is_skimmed(self) -> bool:
        return self.num_blocks > 0 and not self.keys.parts

    @functools.cached_property
    def words(self) -> Words:
        return self.known if self.known.num_blocks == self.num_blocks else self.known.covering(self.text, self.edges)

    def with_blocks(self, texts: Sequence[str]) -> TextIndex:
        added = accumulate(map(len, texts), initial=len(self.text))
        edges = array("q", chain(self.edges[:-1], added))
        return self._with_text("".join([self.text, *texts]), edges, self.keys)

    def with_keys(self, keys: HeadKeys) -> TextIndex:
        return replace(self, keys=keys, known=self.words)

    def with_samples(self, samples: Mapping[int, Part]) -> TextIndex:
        return replace(self, samples={**self.samples, **samples}, known=self.words)

    def head(self, blocks: int) -> TextIndex:
        """Its first blocks."""
        keys = self.keys.blocks(0, blocks)
        if blocks >= self.num_blocks:
            return self.with_keys(keys)
        return self._with_text(self.text[: self.edges[blocks]], self.edges[: blocks + 1], keys)

    def _with_text(self, text: str, edges: Sequence[int], keys: HeadKeys) -> TextIndex:
        whole = min(self.num_blocks, len(edges) - 1) // SAMPLE  # The last one may have been read only in part.
        samples = {number: part for number, part in self.samples.items() if number < whole}
        return TextIndex(text, edges, (0, len(text)), keys, self.words.covering(text, edges), samples)

    def split(self) -> list[TextIndex]:
        """The texts that were joined."""
        parts = []
        for start, stop in pairwise(self.breaks):
            first = bisect_left(self.edges, start)
            last = bisect_left(self.edges, stop)
            last = self.num_blocks if stop == len(self.text) else last
            first = last if start == stop else first
            edges = [edge - start for edge in self.edges[first : last + 1]]
            parts.append(TextIndex(self.text[start:stop], edges, [0, stop - start], self.keys.blocks(first, last)))
        return parts

    @classmethod
    def join(cls, parts: Sequence[TextIndex]) -> TextIndex:
        """If any is skimmed, the whole is."""
        keys = replace(max((part.keys for part in parts), key=lambda keys: len(keys.heads)), parts=())
        if not any(part.is_skimmed for part in parts):
            keys = keys.with_parts(*(each for part in parts for each in part.keys.parts))
        offsets = list(accumulate((len(part.text) for part in parts), initial=0))
        placed = list(zip(offsets, parts, strict=False))
        return cls(
            "".join(part.text for part in parts),
            [offset + edge for offset, part in placed for edge in part.edges[:-1]] + offsets[-1:],
            [offset + at for offset, part in placed for at in part.breaks[:-1]] + offsets[-1:],
            keys,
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
        keys = HeadKeys.empty(heads, layers)
        if "keys" in tensors or "scales" in tensors:
            keys = keys.restored(tensors["keys"], tensors["scales"], (len(edges) - 1) * BLOCK_SIZE, layers)
        return cls(text, edges, breaks, keys)
