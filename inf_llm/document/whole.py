"""Answers from a text that goes whole through attention."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from ..attention.steps import closing_length
from ..chat_format.prompts import common_start
from ..display.progress import Progress
from ..generation.request import Piece, Request
from ..generation.running_batch import RunningBatch
from ..hf.text.chat_template import Arguments


def ask_whole(
    batch: RunningBatch,
    tokenizer: PreTrainedTokenizerBase,
    text: str,
    questions: Sequence[str],
    max_new_tokens: int,
    arguments: Arguments,
    progress: Progress,
) -> Iterator[tuple[list[Piece], float]]:
    """The pieces of each answer, and the share of the text that it saw.

    The text is read once, but for its last tokens, which go with each question.
    """

    def asking(question: str) -> Request:
        return replace(Request.to_answer(text + question, tokenizer, arguments, max_new_tokens), given=text)

    first = asking(questions[0]).prompt
    shared = max(common_start(first, asking("").prompt) - closing_length(batch.runner.config), 1)
    (row,) = batch.add([Request.to_read(first[:shared], is_background=True)])
    list(batch.run(progress))
    for request in map(asking, questions):
        (asked,) = batch.add([request.after(row.context().start_for(request.prompt))])
        yield list(batch.run()), asked.history.share_in_view
