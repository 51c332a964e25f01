"""Answers from a text that goes whole through attention."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from transformers import PreTrainedTokenizerBase

from ..attention.steps import closing_length
from ..display.progress import Progress
from ..generation.prompts import common_start, encode_chat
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

    def encode(question: str) -> list[int]:
        return encode_chat(tokenizer, [{"role": "user", "content": text + question}], arguments=arguments)

    first = encode(questions[0])
    shared = max(common_start(first, encode("")) - closing_length(batch.runner.config), 1)
    (row,) = batch.add([Request(prompt=first[:shared], is_background=True)])
    list(batch.run(progress))
    for question in questions:
        context = row.context().start_for(ids := encode(question))
        prompt = ids[len(context) :]
        (asked,) = batch.add(
            [Request(context=context, prompt=prompt, max_new_tokens=max_new_tokens, is_chat=True, given=text)]
        )
        yield list(batch.run()), asked.history.share_in_view
