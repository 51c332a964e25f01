"""Where a text may be cut: between sentences, lines or words."""

from __future__ import annotations

from itertools import pairwise

import regex

# A full stop ends no sentence after an initial or a title such as "Dr.", or before a small letter.
_FULL_STOP = r"(?<!\b(?:\p{Lu}\p{Ll}{0,2}|Prof))\."
_CLOSE = r"""['"”’)\]]*"""
SENTENCE_END = regex.compile(
    rf"{_FULL_STOP}{_CLOSE}[^\S\n]++(?![\p{{Ll}}\n])|[.!?؟।]{_CLOSE}\s*\n|[!?؟।]{_CLOSE}\s+|[。！？][”’」』]*|\n\s*\n"
)
LINE_END = regex.compile(r"\n")
_EDGES = (SENTENCE_END, LINE_END, regex.compile(r"\s+"))  # The best kind first.
# Prose that was wrapped: a full line breaks off amid its words, and the next goes on with one.
_WRAP = r"(?<=[^\n]{50}(?:[\p{L},;] ?\r?))\n\p{L}"
_HARD_LINE_END = regex.compile(rf"(?!{_WRAP})\n|\r(?!\n)")
_ONLY_A_NUMBER = regex.compile(r"\s*\d+\.\s*")

_REACH = 240  # Characters within which an edge is looked for: about the length of a long sentence.


def edge_before(text: str, at: int, low: int, low_is_edge: bool = True) -> int:
    """A good place to cut, from `low` to `at`. If `low_is_edge`, that is as good as a sentence's."""
    first = max(at - _REACH, low)
    for pattern in _EDGES:
        # White space at `at` may be the rest of an edge.
        places = [found.end() for found in pattern.finditer(text, first, at + 2) if found.start() < at]
        places = [place for place in places if not text[at:place].strip()]
        if places:
            return min(places[-1], at)
        if low_is_edge and first == low:
            return low
    return at


def edge_after(text: str, at: int, high: int, high_is_edge: bool = True) -> int:
    """A good place to cut, from `at` to `high`. If `high_is_edge`, that is as good as a sentence's."""
    last = min(at + _REACH, high)
    for pattern in _EDGES:
        places = [found.end() for found in pattern.finditer(text, max(at - 2, 0), last) if found.end() >= at]
        if places:
            return places[0]
        if high_is_edge and last == high:
            return high
    return at


def sentences_in(text: str) -> list[range]:
    """Or lines, in code, lists and tables. None starts or ends with white space."""
    ends = [0]
    for end in sorted({found.end() for pattern in (SENTENCE_END, _HARD_LINE_END) for found in pattern.finditer(text)}):
        if not _ONLY_A_NUMBER.fullmatch(text, ends[-1], end) or "\n" in text[ends[-1] : end]:  # An item's, in a list.
            ends.append(end)
    parts = ((start, text[start:stop]) for start, stop in pairwise([*ends, len(text)]))
    return [
        range(start + len(part) - len(part.lstrip()), start + len(part.rstrip()))
        for start, part in parts
        if part.strip()
    ]
