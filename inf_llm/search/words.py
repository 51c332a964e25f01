"""Word matching: BM25 over a text's blocks, in any script."""

from __future__ import annotations

import math
import sys
import unicodedata
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import regex
import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

# In these scripts no space parts a word from the next, or from its particles.
_UNSPACED = "".join(rf"\p{{{script}}}" for script in "Han Hiragana Katakana Hangul Thai Lao Khmer Myanmar".split())
_RUN = regex.compile(rf"([{_UNSPACED}]+)|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+", regex.VERSION1)
_STEM = 5  # Letters. Cutting words short joins their inflected forms, and needs no knowledge of the language.
_SATURATION = 1.2
SEGMENT = 1024  # Blocks.

Postings = Mapping[str, Sequence[int]]  # For each term of a segment, the blocks that have it, once for each time.


class Words:
    """A block is scored together with its two neighbours. Blocks are equally long, so length plays no part."""

    def __init__(self, text: str, edges: Sequence[int], known: Sequence[Postings] = ()) -> None:
        """`known` are the first `segments` of a text that has since grown."""
        self._num_blocks, self.segments = len(edges) - 1, list(known)
        for first in range(len(known) * SEGMENT, self._num_blocks, SEGMENT):
            postings: defaultdict[str, array[int]] = defaultdict(lambda: array("i"))
            for start, term in _terms(text[edges[first] : edges[min(first + SEGMENT, self._num_blocks)]]):
                postings[sys.intern(term)].append(bisect_right(edges, edges[first] + start) - 1)
            self.segments.append(postings)

    def match(self, question: str) -> tuple[Tensor, float]:
        """The blocks' scores, and the clarity: from 0 to 1, how much of the question the best block matches.

        A word or two cannot make it clear.
        """
        total, whole = torch.zeros(self._num_blocks, device="cpu"), 0.0
        for term in sorted({term for _, term in _terms(question)}):
            blocks = [block for postings in self.segments for block in postings.get(term, ())]
            own = torch.tensor(blocks, dtype=torch.long, device="cpu").bincount(minlength=self._num_blocks)
            counts = 1.5 * avg_pool1d(own[None].float(), 3, 1, 1)[0] + own / 2  # A neighbour's word counts half.
            whole += (rarity := self._rarity(int((counts > 0).sum())))
            total += rarity * counts * (_SATURATION + 1) / (counts + _SATURATION)
        return total, min(float(total.max()) / (whole + 2 * self._rarity(0)), 1.0)

    def _rarity(self, matches: int) -> float:
        return math.log(1 + (self._num_blocks - matches + 0.5) / (matches + 0.5))


def _terms(text: str) -> Iterator[tuple[int, str]]:
    """Each with its place. Where there are no spaces, every character and every pair of them is a term."""
    for run in _RUN.finditer(text):
        word = unicodedata.normalize("NFKC", run[0]).casefold()
        if run[1]:
            for i in range(len(word)):
                for term in {word[i], word[i : i + 2]}:
                    yield min(run.start() + i, run.end() - 1), term
        else:
            yield run.start(), word[:_STEM] if word.isalpha() else word
