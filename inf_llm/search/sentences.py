"""Where a text may be cut: between paragraphs, sentences, lines or words."""

from __future__ import annotations

import regex

# A full stop ends no sentence after an initial or a title such as "Dr.", or before a small letter.
_FULL_STOP = r"(?<!\b(?:\p{Lu}\p{Ll}{0,2}|Prof))\."
_CLOSE = r"""['"”’)\]]*"""
PARAGRAPH_END = regex.compile(r"\n\s*\n")
SENTENCE_END = regex.compile(
    rf"{_FULL_STOP}{_CLOSE}[^\S\n]++(?!\p{{Ll}})|[.!?؟।]{_CLOSE}[^\S\n]*\n|[!?؟।]{_CLOSE}\s+|[。！？][”’」』]*"
    rf"|{PARAGRAPH_END.pattern}"
)
LINE_END = regex.compile(r"\n")
_WORD_END = regex.compile(r"\s+")

REACH = 240  # Characters within which an edge is looked for: about the length of a long sentence.
Edges = tuple[tuple[regex.Pattern[str], int], ...]  # The best kind first, each with how far away it may be.
TIGHT: Edges = ((SENTENCE_END, REACH), (PARAGRAPH_END, REACH), (LINE_END, REACH), (_WORD_END, 40))
WIDE: Edges = ((PARAGRAPH_END, REACH // 3), *TIGHT)  # A short paragraph, such as an example, stays whole.


def edge_before(text: str, at: int, low: int, low_is_edge: bool = True, edges: Edges = WIDE) -> int:
    """A good place to cut, from `low` to `at`. If `low_is_edge`, that is as good as a paragraph's."""
    for pattern, reach in edges:
        first = max(at - reach, low)
        # White space at `at` may be the rest of an edge.
        places = [found.end() for found in pattern.finditer(text, first, at + 2) if found.start() < at]
        places = [place for place in places if not text[at:place].strip()]
        if places:
            return min(places[-1], at)
        if low_is_edge and first == low and pattern is PARAGRAPH_END:
            return low
    return at


def edge_after(text: str, at: int, high: int, high_is_edge: bool = True, edges: Edges = WIDE) -> int:
    """A good place to cut, from `at` to `high`. If `high_is_edge`, that is as good as a paragraph's."""
    for pattern, reach in edges:
        last = min(at + reach, high)
        places = [found.end() for found in pattern.finditer(text, max(at - 2, 0), last) if found.end() >= at]
        if places:
            return places[0]
        if high_is_edge and last == high and pattern is PARAGRAPH_END:
            return high
    return at
