"""Where a text is cut. A cut depends only on the tokens before it, so it survives an edit elsewhere."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ..settings.config import AttentionConfig
from ..view.turns import Markup

_HASHED_TOKENS = 8
_HASH_BITS = 30
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # Odd, and with no pattern in its bits.


@dataclass(frozen=True)
class Piece:
    """The model reads a row's `tokens` as a prompt of their own, after the ids of a `preface`.

    A piece is open until its cut has come, and may still grow.
    """

    tokens: range
    preface: Sequence[int]
    is_open: bool

    def prompt(self, ids: Sequence[int]) -> array[int]:
        return array("i", self.preface) + array("i", ids[self.tokens.start : self.tokens.stop])

    def digest(self, ids: Sequence[int]) -> bytes:
        """Equal for two pieces only if one model gives them the same keys and values."""
        return hashlib.sha256(array("i", [len(self.preface)]) + self.prompt(ids)).digest()


def pieces_of(ids: Sequence[int], markup: Markup, config: AttentionConfig) -> list[Piece]:
    """A preface is the opening of a user's turn, and then the tokens before the piece: its lead."""
    opening = markup.opening[: config.piece_room - config.piece_lead - config.piece_size]
    longest = config.piece_room - config.piece_lead - len(opening)
    cuts = _cuts(_scores(np.asarray(ids), markup), config.piece_size, longest)
    pieces = []
    for start, stop in pairwise([*cuts, len(ids)]):
        lead = ids[max(start - config.piece_lead, 0) : start]
        preface = [*opening, *lead] if start > config.piece_lead else lead
        pieces.append(Piece(range(start, stop), preface, is_open=start == cuts[-1]))
    return [piece for piece in pieces if piece.tokens]


def _cuts(scores: NDArray[np.uint32], shortest: int, longest: int) -> list[int]:
    """A piece ends with the first token that scores best among the last `shortest`, once it has that many.

    Such a token stands out wherever the piece began, so the cuts of an edited text soon fall in their old places.
    """
    ends = np.flatnonzero(scores == _running_maximum(scores, shortest)) + 1
    cuts = [0]
    while True:
        upcoming = ends[ends.searchsorted(cuts[-1] + shortest) :][:1].tolist()
        cut = min([*upcoming, cuts[-1] + longest])
        if cut > len(scores):
            return cuts
        cuts.append(cut)


def _scores(ids: NDArray[np.int64], markup: Markup) -> NDArray[np.uint32]:
    """The end of a message beats that of a line, which beats any other token. A hash decides between equals."""
    hashes = np.zeros(len(ids), np.uint64)
    for back in range(min(_HASHED_TOKENS, len(ids))):
        hashes[back:] += ids[: len(ids) - back].astype(np.uint64)
        hashes *= _MIXER
        hashes ^= hashes >> np.uint64(32)
    ranks = np.where(np.isin(ids, list(markup.closers)), 2, np.isin(ids, list(markup.line_ends)))
    return (ranks.astype(np.uint32) << _HASH_BITS) | (hashes >> np.uint64(64 - _HASH_BITS)).astype(np.uint32)


def _running_maximum(scores: NDArray[np.uint32], count: int) -> NDArray[np.uint32]:
    """Of the `count` scores that end at each place."""
    highest = scores.copy()
    covered = 1
    while covered < count:
        step = min(covered, count - covered)
        highest[step:] = np.maximum(highest[step:], highest[:-step])
        covered += step
    return highest
