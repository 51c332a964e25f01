"""Asks every part of a text, for what no few passages can answer: summaries, lists and counts."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from transformers import PreTrainedTokenizerBase

from ...generation.bulk import Bulk
from ...generation.request import Request
from ...hf.patching.runner import Runner
from ...hf.text.chat_template import Arguments
from ...search.selection import Source
from ...search.sentences import edge_before
from ...search.tables import Headers
from .finding import Finder
from .reporting import Reporter, spoken_duration

_NOTHING = "NOTHING"
_ON_A_PART = (
    "{text}\n\nThat is one part of a longer text, about which someone asks: {question}\n\n"
    f"Note briefly all that this part contributes to the answer. If it contributes nothing, write {_NOTHING}."
)
_ON_NOTES = (
    "{text}\n\nThose are notes on parts of a longer text, about which someone asks: {question}\n\n"
    "Join them into one shorter note that keeps all that bears on the answer."
)
_BATCH_SIZE = 8
_NOTE_TOKENS = 128
_TRIAL_CHARS = 800
_TRIAL_TOKENS = 4


def _header(text: str, headers: Headers, part: Source, files: Sequence[range]) -> str:
    """Of the table in which it starts."""
    file = next(file for file in files if part.start in file)
    header = headers.of(range(part.start, part.start + 1), file)
    return text[header.start : header.stop] if header and header.start < part.start else ""


@dataclass(frozen=True)
class Notes:
    """`sources` are the parts that had something to say."""

    text: str
    sources: Sequence[Source]


@dataclass(frozen=True)
class NoteTaker:
    """A part, and a set of notes, has at most `part_chars` characters."""

    runner: Runner
    tokenizer: PreTrainedTokenizerBase
    arguments: Arguments | None
    part_chars: int
    reporter: Reporter
    chunk_size: int

    def notes(self, finder: Finder, files: Sequence[range], question: str) -> Notes:
        text = finder.index.text
        parts = self._parts(text, files)
        headers = Headers(text)
        texts = [
            finder.heading(part) + _header(text, headers, part, files) + text[part.start : part.end].rstrip()
            for part in parts
        ]
        duration = spoken_duration(self._seconds_for(texts, question))
        self.reporter.note(
            f"to cover the text, each of its {len(parts):,} parts is asked, which will take up to about {duration}"
        )
        replies = self._ask(_ON_A_PART, texts, question)
        kept = [
            (part, reply)
            for part, reply in zip(parts, replies, strict=True)
            if reply.strip(" .*").upper() not in ("", _NOTHING)
        ]
        notes = [reply for _, reply in kept]
        while len(notes) > 1 and len("\n\n".join(notes)) > self.part_chars:
            notes = self._ask(_ON_NOTES, self._grouped(notes), question)
        return Notes("\n\n".join(notes), [part for part, _ in kept])

    def _parts(self, text: str, files: Sequence[range]) -> list[Source]:
        """They cover the files, and none spans two."""
        parts = []
        for file in files:
            start = file.start
            stop = file.stop
            while start < stop:
                end = start + self.part_chars
                end = stop if end >= stop else edge_before(text, end, (start + end + 1) // 2, low_is_edge=False)
                parts.append(Source(start, end, 0.0))
                start = end
        return [part for part in parts if text[part.start : part.end].strip()]

    def _grouped(self, notes: Sequence[str]) -> list[str]:
        """Each group takes at least two, so that every round leaves fewer."""
        groups: list[list[str]] = [[]]
        for note in notes:
            if len(groups[-1]) >= 2 and sum(map(len, groups[-1])) + len(note) > self.part_chars:
                groups.append([])
            groups[-1].append(note)
        return ["\n\n".join(group) for group in groups]

    @property
    def _bulk(self) -> Bulk:
        return Bulk(self.runner, self.tokenizer, _BATCH_SIZE, self.chunk_size)

    def _ask(self, template: str, texts: Sequence[str], question: str) -> list[str]:
        requests = [self._request(template.format(text=text, question=question), _NOTE_TOKENS) for text in texts]
        with self.reporter.progress() as progress:
            replies = self._bulk.texts(requests, "part", progress)
        return [reply.strip() for reply in replies]

    def _request(self, content: str, max_new_tokens: int) -> Request:
        return Request.to_answer(content, self.tokenizer, self.arguments, max_new_tokens)

    def _seconds_for(self, texts: Sequence[str], question: str) -> float:
        """From a trial: reading a short prompt, and a few steps of a whole batch."""
        sample = _ON_A_PART.format(text=max(texts, key=len)[:_TRIAL_CHARS], question=question)
        rows = min(len(texts), _BATCH_SIZE)
        reading = self._timed([self._request(sample, 1)]) / len(sample)
        trial = replace(Request.to_continue([0], _TRIAL_TOKENS), ignores_eos=True)
        step = self._timed([trial] * rows) / _TRIAL_TOKENS
        characters = sum(len(text) + len(_ON_A_PART) + len(question) for text in texts)
        return reading * characters + step * _NOTE_TOKENS * -(-len(texts) // rows)

    def _timed(self, requests: Sequence[Request]) -> float:
        began = time.perf_counter()
        list(self._bulk.run(requests))
        return time.perf_counter() - began
