"""Ranks the best matches again, by how near their meaning is to the question's."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from .index import TextIndex
from .ranking import best_blocks, standardised
from .tables import whole_lines
from .words import Scores

Similarities = Callable[[Sequence[range]], Scores]  # For ranges of a text's characters.

_SHORTLIST = 96  # Places. A small model reads them in a second or two.
_WORDS_EQUAL_MEANING = 0.25  # A clarity. Above it, the words count for more than the meaning.
_BEHIND = 4  # Standard deviations. A place that is further behind the best is not worth the model's time.


def by_meaning(
    index: TextIndex, scores: Scores, clarity: float, similarities: Similarities, others: Mapping[range, float]
) -> Scores:
    """New scores from 0 to 1 for the blocks of the places that stand out, and -1 for all others.

    `others` are characters that were found by meaning alone, each with its similarity.
    """
    rescored = np.full(len(scores), -1, np.float32)
    places = _places(index, scores)
    if not places:
        return rescored
    by_words = np.array([scores[blocks.start : blocks.stop].max() for blocks in places])
    near = similarities([_characters(index, blocks) for blocks in places])
    joined = standardised(standardised(near) + clarity / _WORDS_EQUAL_MEANING * standardised(by_words))
    own = 1 - (joined.max() - joined) / _BEHIND
    own[0] = max(own[0], 0.5)  # A model of meaning cannot tell one number or rare name from another.
    for blocks, score in zip(places, own, strict=True):
        if score > 0:
            part = scores[blocks.start : blocks.stop]
            rescored[blocks.start : blocks.stop] = score * (part / max(part.max(), 1e-6)) ** 2
    return np.maximum(rescored, _scores_of(index, others, near))


def _scores_of(index: TextIndex, others: Mapping[range, float], near: Scores) -> Scores:
    """On the scale of the places, which are so `near`."""
    scores = np.full(index.num_blocks, -1, np.float32)
    nearest = max([near.max(), *others.values()])
    for part, similarity in others.items():
        score = 1 - (nearest - similarity) / (_BEHIND * max(near.std(), 1e-6))
        if score > 0:
            blocks = slice(bisect_right(index.edges, part.start) - 1, bisect_left(index.edges, part.stop))
            scores[blocks] = np.maximum(scores[blocks], score)
    return scores


def _places(index: TextIndex, scores: Scores) -> list[range]:
    """The best blocks with their neighbours, best first. No two overlap, and none crosses into another file."""
    is_free = scores >= 0
    places: list[range] = []
    for block in best_blocks(scores, 5 * _SHORTLIST):
        if is_free[block] and len(places) < _SHORTLIST:
            near = range(max(block - 1, 0), min(block + 2, len(scores)))
            own = [each for each in near if is_free[each] and _file_of(index, each) == _file_of(index, block)]
            places.append(range(own[0], own[-1] + 1))
            is_free[own] = False
    return places


def _file_of(index: TextIndex, block: int) -> int:
    return min(bisect_right(index.breaks, index.edges[block]), len(index.breaks) - 1)


def _characters(index: TextIndex, blocks: range) -> range:
    """In whole lines, where those are short."""
    own = range(index.edges[blocks.start], index.edges[blocks.stop])
    file = _file_of(index, blocks.start)
    reach = range(max(own.start - 80, index.breaks[file - 1]), min(own.stop + 80, index.breaks[file]))
    return whole_lines(index.text, own, reach)
