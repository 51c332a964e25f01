"""A text, cut into blocks of tokens, with the keys of a few heads for each."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from ..kernels.attention import Geometry
from ..storage.tensor_file import from_text, to_text
from .heads import Head, HeadIndex
from .words import Words

BLOCK_SIZE = 32  # Tokens. Stored keys depend on it, so it is part of the file formats.


@dataclass(frozen=True)
class TextIndex:
    """Block i is `text[edges[i] : edges[i + 1]]`. Joined texts meet at `breaks`, which no passage crosses."""

    text: str
    edges: list[int]
    breaks: list[int]
    keys: HeadIndex

    @functools.cached_property
    def words(self) -> Words:
        return Words(self.text, self.edges)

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
        text, (edges, breaks) = (
            to_text(tensors["text"]),
            (tensors[name].long().tolist() for name in ("edges", "breaks")),
        )
        if not all(at == sorted(at) and (at[0], at[-1]) == (0, len(text)) for at in (edges, breaks)):
            raise ValueError("its index does not fit its text")
        keys = HeadIndex.empty(heads, layers, BLOCK_SIZE)
        return cls(
            text,
            edges,
            breaks,
            keys.restored(tensors["keys"], tensors["scales"], (len(edges) - 1) * BLOCK_SIZE, layers),
        )
