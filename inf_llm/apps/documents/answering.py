"""From a question to an answer that can be checked."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace

from transformers import PreTrainedTokenizerBase

from ...chat_format.messages import Message
from ...generation.bulk import Outcome
from ...generation.context import Context
from ...generation.request import Piece, Request, require_sound
from ...generation.row import Row
from ...generation.running_batch import RunningBatch
from ...hf.patching.runner import Runner
from ...hf.text.chat_template import Arguments
from ...search.selection import Source
from ...search.sentences import sentences_in
from ...sources.attribution import Exchange
from .answers import NOT_FOUND, Answer, AnswerStream
from .citing import Citer
from .finding import Finder, in_reading_order, quote
from .limits import MAX_QUESTION_CHARS
from .parts import NoteTaker
from .reporting import Reporter
from .verdict import Chat, Judge, is_unrelated

Showing = Callable[[Sequence[Source]], None]  # It is given the passages as soon as they are found.

_SENTENCE_CHARS = 200  # A longer one is known by its end.


@dataclass(frozen=True)
class Material:
    """What a text gives for a question: the `message` for the model, or None if it does not hold the answer.

    The message has the `sources` in this order, unless it `is_notes` on them. The model has read the `context` so far.
    """

    message: str | None
    sources: Sequence[Source]
    share: float
    context: Context
    is_notes: bool = False
    is_unrelated: bool = False

    @property
    def answer(self) -> Answer:
        """So far."""
        sources = tuple(sorted(self.sources, key=lambda source: -source.score))
        return Answer("" if self.message else NOT_FOUND, sources, self.share, is_found=self.message is not None)


@dataclass(frozen=True)
class Answerer:
    """`method` is "document", to answer from passages, or "parts", to ask each part of the text."""

    runner: Runner
    tokenizer: PreTrainedTokenizerBase
    finder: Finder
    arguments: Arguments | None
    max_source_chars: int
    method: str
    reporter: Reporter
    chunk_size: int

    def answers(self, questions: Sequence[str], max_new_tokens: int) -> list[Answer]:
        """They are generated in one batch."""
        origin = Context(self.runner.new_row())
        materials = [self.material(question, ((), origin)) for question in questions]
        batch = RunningBatch(self.runner, self.tokenizer, self.chunk_size, origin)
        asked = [number for number, material in enumerate(materials) if material.message]
        rows = batch.add([self._request(materials[number], max_new_tokens) for number in asked])
        pieces = list(require_sound(batch.run()))
        answers = [material.answer for material in materials]
        for number, row in zip(asked, rows, strict=True):
            own = [piece for piece in pieces if piece.row == row.number]
            answers[number] = self._finished(materials[number], questions[number], row, own)
        return answers

    def stream(self, question: str, max_new_tokens: int, show: Showing | None = None) -> AnswerStream:
        material = self.material(question, ((), Context(self.runner.new_row())), show)
        return AnswerStream(material.answer, self._pieces(material, question, max_new_tokens))

    def material(self, message: str, earlier: Chat, show: Showing | None = None) -> Material:
        """For a `message` that the model is to answer, after an `earlier` chat."""
        question = message.strip()[-MAX_QUESTION_CHARS:]
        scope = self.finder.scope(question)
        if self.method == "parts" and sum(map(len, scope)) > self.max_source_chars:
            notes = self._note_taker.notes(self.finder, scope, question)
            shown = f"{notes.text}\n\n{message}" if notes.text else None
            return Material(shown, notes.sources, self.finder.share_read(question), earlier[1], is_notes=True)
        with self.reporter.waiting("searching"):
            found = self.finder.find(question, self.max_source_chars, _last_said(earlier[0]))
        if show and found.passages and found.share < 1:
            show(found.passages)
        sources = in_reading_order(found.passages)
        passages = self.quote(sources)
        if not sources:
            return Material(None, (), 0.0, earlier[1])
        if self.method == "parts":  # The text is one part.
            return Material(f"{passages}\n\n{message}", sources, found.share, earlier[1])
        with self.reporter.waiting("reading the passages"):
            holds, context = self._judge.holds_the_answer(found, passages, question, earlier)
        if not holds:
            return Material(None, sources, found.share, earlier[1], is_unrelated=is_unrelated(found))
        return Material(f"{passages}\n\n{message}", sources, found.share, context)

    def quote(self, sources: Sequence[Source]) -> str:
        return quote(self.finder.index.text, sources, self.finder.heading)

    def checked(self, answer: Answer, material: Material, question: str, exchange: Exchange) -> Answer:
        """With its citations. Notes are the model's own words, so an answer from those is tied to the text afresh."""
        citer = Citer(self.runner, self.tokenizer, self.arguments, self.finder.index.text)
        sources = material.sources
        if material.is_notes:
            wording = f"{question} {answer.text}"[:MAX_QUESTION_CHARS]
            sources = in_reading_order(self.finder.find(wording, self.max_source_chars).passages)
        if material.is_notes or exchange.history is None:
            exchange = citer.as_if_from(self.quote(sources), question, answer)
        return citer.cited(answer, sources, exchange)

    @property
    def _note_taker(self) -> NoteTaker:
        return NoteTaker(
            self.runner, self.tokenizer, self.arguments, self.max_source_chars, self.reporter, self.chunk_size
        )

    @functools.cached_property
    def _judge(self) -> Judge:
        return Judge(self.runner, self.tokenizer, self.arguments, self.chunk_size)

    def _pieces(self, material: Material, question: str, max_new_tokens: int) -> Generator[str, None, Answer]:
        if material.message is None:
            yield NOT_FOUND
            return material.answer
        batch = RunningBatch(self.runner, self.tokenizer, self.chunk_size, material.context)
        (row,) = batch.add([self._request(material, max_new_tokens)])
        pieces = yield from written(batch, self.reporter)
        with self.reporter.waiting("finding the sources"):
            return self._finished(material, question, row, pieces)

    def _request(self, material: Material, max_new_tokens: int) -> Request:
        request = Request.to_answer(material.message or "", self.tokenizer, self.arguments, max_new_tokens)
        return replace(request.after(material.context.start_for(request.prompt)), given=())

    def _finished(self, material: Material, question: str, row: Row, pieces: Sequence[Piece]) -> Answer:
        outcome = Outcome.of(pieces)
        answer = replace(material.answer, text=outcome.text, is_cut=outcome.finish_reason == "length")
        return self.checked(answer, material, question, row.exchange())


def written(batch: RunningBatch, reporter: Reporter) -> Generator[str, None, list[Piece]]:
    """The text of a batch's one row, as it comes. Until it begins, the model reads and perhaps reasons."""
    coming = require_sound(batch.run())
    pieces = []
    with reporter.waiting("reading the question"):
        for piece in coming:
            pieces.append(piece)
            if piece.text:
                break
    yield "".join(piece.text for piece in pieces)
    for piece in coming:
        pieces.append(piece)
        yield piece.text
    return pieces


def _last_said(messages: Sequence[Message]) -> list[str]:
    """The last sentence of the last question, and of its answer."""
    texts = [message["content"][-_SENTENCE_CHARS:] for message in messages[-2:] if message["role"] != "system"]
    return [text[part.start : part.stop] for text in texts for part in sentences_in(text)[-1:]]
