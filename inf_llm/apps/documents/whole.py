"""Answers from a text that goes whole through attention."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace

from transformers import PreTrainedTokenizerBase

from ...attention.steps import closing_length
from ...chat_format.prompts import common_start
from ...generation.bulk import Outcome
from ...generation.request import Request
from ...generation.running_batch import RunningBatch
from ...hf.patching.runner import Runner
from ...hf.text.chat_template import Arguments
from ...search.selection import Source, union
from ...sources.attribution import Exchange
from ...sources.citations import Citation
from .answering import written
from .answers import Answer, AnswerStream
from .citing import Citer
from .limits import MAX_SOURCE_CHARS
from .reporting import Reporter


@dataclass(frozen=True)
class WholeReader:
    runner: Runner
    tokenizer: PreTrainedTokenizerBase
    arguments: Arguments | None
    text: str
    share_read: float

    def ask(
        self, questions: Sequence[str], max_new_tokens: int, chunk_size: int, reporter: Reporter
    ) -> Iterator[AnswerStream]:
        """The text is read once, but for its last tokens, which go with each question. Each stream must be used up."""

        def asking(question: str) -> Request:
            request = Request.to_answer(self.text + question, self.tokenizer, self.arguments, max_new_tokens)
            return replace(request, given=self.text)

        def answering(question: str) -> Generator[str, None, Answer]:
            request = asking(question)
            (row,) = batch.add([request.after(read.context().start_for(request.prompt))])
            outcome = Outcome.of((yield from written(batch, reporter)))
            share = row.history.share_in_view * self.share_read
            answer = Answer(outcome.text, (), share, is_cut=outcome.finish_reason == "length")
            with reporter.waiting("finding the sources"):
                return self.checked(answer, outcome.sources, question, row.exchange())

        batch = RunningBatch(self.runner, self.tokenizer, chunk_size)
        first = asking(questions[0]).prompt
        shared = max(common_start(first, asking("").prompt) - closing_length(self.runner.config), 1)
        (read,) = batch.add([Request.to_read(first[:shared], is_background=True)])
        with reporter.progress() as progress:
            list(batch.run(progress))
        for question in questions:
            yield AnswerStream(Answer("", ()), answering(question))

    def checked(
        self, answer: Answer, drawn_on: Sequence[Source | Citation], question: str, exchange: Exchange
    ) -> Answer:
        """With its citations. If the row was not read exactly, the best that it has `drawn_on` is read again."""
        citer = Citer(self.runner, self.tokenizer, self.arguments, self.text)
        sources: Sequence[Source] = [Source(0, len(self.text), 1.0)]
        if exchange.history is None:
            sources = _best_of(drawn_on)
            passages = "\n\n".join(self.text[source.start : source.end] for source in sources)
            exchange = citer.as_if_from(passages, question, answer)
        return citer.cited(replace(answer, sources=tuple(sources)), sources, exchange)


def _best_of(sources: Sequence[Source | Citation]) -> Sequence[Source]:
    kept = []
    room = MAX_SOURCE_CHARS
    for source in sorted(sources, key=lambda source: -source.score):
        if room > 0:
            kept.append(Source(source.start, min(source.end, source.start + room), source.score))
        room -= source.end - source.start
    return union(kept)
