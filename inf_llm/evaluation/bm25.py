"""BM25 over a text's blocks: the baseline for Document."""

from __future__ import annotations

import math
import re
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"  # Written without spaces, so each counts as a word.
_WORD = re.compile(f"[{_IDEOGRAPHS}]|[^\\W{_IDEOGRAPHS}]+")
_SATURATION = 1.2


class Bm25:
    """A block is scored together with its two neighbours. Blocks are equally long, so length plays no part."""

    def __init__(self, text: str, edges: Sequence[int]) -> None:
        self._num_blocks = len(edges) - 1
        self._blocks_of: defaultdict[str, array[int]] = defaultdict(lambda: array("i"))
        for word in _WORD.finditer(text):
            self._blocks_of[word[0].lower()].append(bisect_right(edges, word.start()) - 1)

    def scores(self, question: str) -> Tensor:
        total = torch.zeros(self._num_blocks)
        for word in sorted({word.lower() for word in _WORD.findall(question)} & self._blocks_of.keys()):
            own = (
                torch.frombuffer(self._blocks_of[word], dtype=torch.int32).bincount(minlength=self._num_blocks).float()
            )
            counts = 1.5 * avg_pool1d(own[None], 3, 1, 1)[0] + own / 2  # A neighbour's word counts half.
            matches = int((counts > 0).sum())
            rarity = math.log(1 + (self._num_blocks - matches + 0.5) / (matches + 0.5))
            total += rarity * counts * (_SATURATION + 1) / (counts + _SATURATION)
        return total
