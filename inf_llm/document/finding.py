"""Finds the passages of a document that bear on a question."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..hf.heads.lower_layers import LowerLayers
from ..hf.text.tokens import encode_text
from ..search.heads import BLOCK_SIZE, Part, quantise
from ..search.index import PIECE, PIECE_LEAD_IN, TextIndex
from ..search.passages import Source, choose_passages
from ..search.relevance import Ranker, shortlist_of
from ..view.requests import LEAST_CLARITY
from .names import Names

_WORDS_EQUAL_HEADS = 0.5  # A clarity. Below it, chance matches would crowd out what a question puts in other words.


class PassageFinder:
    """Its `index` gains the keys of the pieces that it reads, if the text is skimmed."""

    def __init__(self, lower: LowerLayers, index: TextIndex, names: Names | None) -> None:
        self.index = index
        self._lower = lower
        self._names = names
        self._ranker: Ranker | None = None

    def find(self, questions: Sequence[Sequence[str]], budget: int) -> list[tuple[Source, ...]]:
        """Each question may come in several wordings, which share the room by how clearly they match."""
        texts = [wording for wordings in questions for wording in wordings]
        ids = [encode_text(self._lower.tokenizer, text) for text in texts]
        vectors = dict(zip(texts, self._lower.queries(ids, self.index.keys.heads), strict=True))
        return [self._find(wordings, vectors, budget) for wordings in questions]

    def _find(self, wordings: Sequence[str], vectors: dict[str, Tensor], budget: int) -> tuple[Source, ...]:
        matches = [self.index.words.match(wording) for wording in wordings]
        if self._names:
            matches = list(map(self._names.added_to, matches, wordings))
        clearest = max(match.clarity for match in matches)
        weights = [(LEAST_CLARITY + match.clarity) / (LEAST_CLARITY + clearest) for match in matches]
        if self.index.is_skimmed:
            shortlist = shortlist_of(matches, weights)
            self._read(shortlist)
            self._ranker = Ranker(self.index, _WORDS_EQUAL_HEADS, shortlist)
        self._ranker = self._ranker or Ranker(self.index, _WORDS_EQUAL_HEADS)
        each = [self._ranker.scores(match, vectors[text]) for match, text in zip(matches, wordings, strict=True)]
        top = max(each[0].max(), 1e-6)  # The first wording's scores are the scale.
        scaled = [weight * top * own / max(own.max(), 1e-6) for weight, own in zip(weights, each, strict=True)]
        scores = np.max(scaled, 0)
        if self._names:
            self._names.put_first(scores, wordings[0])
        return tuple(choose_passages(self.index, scores, budget))

    def _read(self, pieces: Sequence[int]) -> None:
        """A skimmed text keeps no ids, so its blocks are tokenized again. One may come out a token longer."""
        missing = [number for number in pieces if number not in self.index.pieces]
        leads = [self._ids(number * PIECE - 1)[-PIECE_LEAD_IN:] for number in missing]
        blocks = [[self._ids(number * PIECE + i) for i in range(PIECE)] for number in missing]
        texts = [[token for part in (lead, *own) for token in part] for lead, own in zip(leads, blocks, strict=True)]
        keys = self._lower.keys(texts, self.index.keys.heads)
        self.index = self.index.with_pieces(dict(zip(missing, map(_in_blocks, keys, leads, blocks), strict=True)))

    def _ids(self, block: int) -> list[int]:
        index = self.index
        if not 0 <= block < index.num_blocks:
            return []
        return encode_text(self._lower.tokenizer, index.text[index.edges[block] : index.edges[block + 1]])


def _in_blocks(keys: Tensor, lead_in: Sequence[int], blocks: Sequence[Sequence[int]]) -> Part:
    """Each block's keys, cut or padded to its size."""
    stored = torch.zeros(len(keys), len(blocks) * BLOCK_SIZE, keys.shape[2], dtype=torch.int8, device="cpu")
    scales = torch.zeros(stored.shape[:2], dtype=torch.float16, device="cpu")
    for number, own in enumerate(keys[:, len(lead_in) :].split(list(map(len, blocks)), 1)):
        place = slice(number * BLOCK_SIZE, number * BLOCK_SIZE + min(own.shape[1], BLOCK_SIZE))
        stored[:, place], scales[:, place] = quantise(own[:, :BLOCK_SIZE])
    return stored, scales
