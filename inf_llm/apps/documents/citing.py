"""Ties an answer to the lines of the text that it drew on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from ...generation.request import Request
from ...hf.patching.runner import Runner
from ...hf.text.chat_template import Arguments
from ...hf.text.tokens import encode_text
from ...search.selection import Source
from ...sources.attribution import Exchange, attribute
from .answers import Answer


@dataclass(frozen=True)
class Citer:
    runner: Runner
    tokenizer: PreTrainedTokenizerBase
    arguments: Arguments | None
    text: str

    def cited(self, answer: Answer, sources: Sequence[Source], exchange: Exchange) -> Answer:
        """The `exchange` gave the answer, and its prompt has the `sources` in this order."""
        texts = [self.text[source.start : source.end] for source in sources]
        return answer.supported_by(attribute(self.runner, self.tokenizer, exchange, texts, answer.text), sources)

    def as_if_from(self, passages: str, question: str, answer: Answer) -> Exchange:
        """For an answer that the model reached in another way than by reading just these passages."""
        prompt = Request.to_answer(f"{passages}\n\n{question}", self.tokenizer, self.arguments, 0).prompt
        return Exchange(prompt, encode_text(self.tokenizer, answer.text))
