"""Whether a text holds the answer to a question, by its words or, where they leave doubt, by asking the model."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from ...chat_format.messages import Message
from ...chat_format.prompts import encode_chat
from ...generation.context import Context
from ...generation.request import Request, require_sound
from ...generation.running_batch import RunningBatch
from ...hf.heads.facts import FACTS
from ...hf.patching.runner import Runner
from ...hf.text.chat_template import Arguments, without_thinking
from ...hf.text.tokens import encode_text
from ...search.words import CLEAR
from ...settings.limits import CHUNK_SIZE
from .finding import Found

Chat = tuple[Sequence[Message], Context]  # Messages so far, and what has been read.

_ASKING = "{passages}\n\nQuestion: {question}\n\nDoes the text above give the answer to that question? Say Yes or No."
_SURE = 0.01  # Even a model that can tell says No of many passages that answer, but seldom at 100 to 1.


@dataclass(frozen=True)
class Judge:
    runner: Runner
    tokenizer: PreTrainedTokenizerBase
    arguments: Arguments | None
    chunk_size: int = CHUNK_SIZE

    def holds_the_answer(self, found: Found, passages: str, question: str, earlier: Chat) -> tuple[bool, Context]:
        """With what has now been read. The answer's own prompt starts alike, and can go on from that."""
        is_doubted = bool(found.unknown_names) or (found.is_telling and is_unrelated(found))
        if (found.is_telling and not is_doubted) or not self._can_tell:
            return not is_doubted, earlier[1]
        belief, context = self._belief(passages, question, earlier)
        return belief > (0.5 if is_doubted else _SURE), context

    @functools.cached_property
    def _can_tell(self) -> bool:
        """A small model gives the same reply whatever it is shown. It has a vote only if it passes this trial."""
        *given, (_, unanswered, _) = FACTS[:4]
        text = " ".join(fact for fact, _, _ in given)
        yes, context = self._belief(text, given[1][1], ((), Context(self.runner.new_row())))
        no, _ = self._belief(text, unanswered, ((), context))
        return yes > 0.5 > no

    def _belief(self, passages: str, question: str, earlier: Chat) -> tuple[float, Context]:
        """The share of Yes, among Yes and No."""
        messages, known = earlier
        asking = {"role": "user", "content": _ASKING.format(passages=passages, question=question)}
        ids = encode_chat(
            self.tokenizer, [*messages, asking], arguments=without_thinking(self.tokenizer, self.arguments)
        )
        start = known.start_for(ids)
        batch = RunningBatch(self.runner, self.tokenizer, self.chunk_size, start)
        (row,) = batch.add([Request.to_read(ids).after(start)])
        list(require_sound(batch.run()))
        assert row.logits is not None
        probabilities = row.logits.softmax(-1)
        yes, no = (float(probabilities[encode_text(self.tokenizer, word)[0]]) for word in ("Yes", "No"))
        return yes / max(yes + no, 1e-30), row.context()


def is_unrelated(found: Found) -> bool:
    """Whether a message has so little in common with the text that it is likely about something else."""
    return found.clarity < CLEAR
