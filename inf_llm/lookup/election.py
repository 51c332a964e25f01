"""Elects the passages that a row reads again."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch

from ..config import AttentionConfig
from ..search.passages import Source, choose_passages
from ..search.relevance import relevance
from ..search.words import SEGMENT, Words
from .questions import Ending, Question
from .transcript import Finder, Transcript


def elect_passages(
    transcript: Transcript, finder: Finder, config: AttentionConfig, cut: int, end: int, follows_prompt: bool
) -> list[int]:
    """Whole pages of ids to read just before token `cut`, for the tokens up to `end`. Updates the transcript.

    They are the passages, the best last, and then the start of the sentence that the cut would break.
    """
    ids, index, limit = transcript.ids, transcript.index, config.passage_pages * config.block_size
    transcript.due = config.next_election(end)
    if index is None or not transcript.blocks:
        return []
    text = _IndexedText(transcript, finder, config, index.block_size)
    ending, words = Ending(finder, ids, text.stop, end), Words(text.text, text.edges, transcript.segments)
    transcript.segments = tuple(words.segments[: len(transcript.texts) // SEGMENT])
    if follows_prompt or not transcript.question:
        questions = ending.questions(words)
        transcript.question = questions[0].tokens
    else:
        questions = [Question(transcript.question), Question(ending.last_tokens)]
    asked = [ids[tokens.start : tokens.stop] for tokens, _ in questions]
    queries = finder.queries(asked, index.heads) if index.heads else [torch.empty(0)] * len(asked)
    each = [
        weight * relevance(words, finder.spell(ids, tokens.start, tokens.stop), index, own)
        for (tokens, weight), own in zip(questions, queries, strict=True)
    ]
    scores = torch.stack(each).amax(0)

    separator = finder.separator[: limit // 8]
    first = ending.sentence_start(min(cut, transcript.question.start) if follows_prompt else cut)
    lead_in = [*separator, *ids[max(first, cut - limit // 3) : cut]]
    chars = (limit - len(lead_in)) * len(text.text) // (text.stop - config.n_init)
    chosen = choose_passages(text.text, text.edges, [0, len(text.text)], scores, max(chars, 1))
    sources = sorted(map(text.in_tokens, chosen), key=lambda source: -source.score)
    needed = len(lead_in) + sum(source.end - source.start + len(separator) for source in sources)
    size = min(max(needed + -needed % config.block_size, config.block_size), limit)
    sources = _filling(sources, size - len(lead_in), len(separator))
    transcript.sources = _union([*transcript.sources, *sources])
    passages = [token for source in reversed(sources) for token in (*separator, *ids[source.start : source.end])]
    return [*ids[cut - (size - len(lead_in) - len(passages)) : cut], *passages, *lead_in]


class _IndexedText:
    """The text of a row's indexed blocks, whose tokens end at `stop`."""

    def __init__(self, transcript: Transcript, finder: Finder, config: AttentionConfig, size: int) -> None:
        self._ids, self._finder, self._first, self._size = transcript.ids, finder, config.n_init, size
        self.stop = config.n_init + transcript.blocks * config.block_size
        starts = range(config.n_init + len(transcript.texts) * size, self.stop, size)
        transcript.texts += [finder.spell(self._ids, start, start + size) for start in starts]
        self.text, self.edges = "".join(transcript.texts), list(accumulate(map(len, transcript.texts), initial=0))

    def in_tokens(self, source: Source) -> Source:
        return Source(self._token_at(source.start), self._token_at(source.end - 1, is_end=True), source.score)

    def _token_at(self, character: int, is_end: bool = False) -> int:
        """The first token of a character, or the one after its last."""
        block = bisect_right(self.edges, character) - 1
        start, offset = self._first + block * self._size, character - self.edges[block]

        def spelled(count: int) -> int:
            return len(self._finder.spell(self._ids, start, start + count))

        after = bisect_right(range(self._size), offset, key=spelled)
        return start + (after if is_end else bisect_left(range(after), spelled(after - 1), key=spelled))


def _filling(sources: Sequence[Source], room: int, gap: int) -> list[Source]:
    """The best passages, each after a gap. The last of them grows or shrinks at its start, so as to fill `room`."""
    kept = []
    for source in sources:
        size = room - gap if source is sources[-1] else min(source.end - source.start, room - gap)
        if size > 0:
            kept.append(replace(source, start=max(source.end - size, 0), end=max(source.end, size)))
            room -= size + gap
    return kept


def _union(sources: Sequence[Source]) -> tuple[Source, ...]:
    """In the text's order, with none overlapping."""
    joined: list[Source] = []
    for source in sorted(sources, key=lambda source: source.start):
        if joined and source.start < joined[-1].end:
            last = joined.pop()
            source = Source(last.start, max(last.end, source.end), max(last.score, source.score))
        joined.append(source)
    return tuple(joined)
