"""Whether a text holds the answer to a question, by its words and by asking the model."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from ..chat_format.messages import Message
from ..chat_format.prompts import encode_chat
from ..generation.context import Context
from ..generation.request import Request, require_sound
from ..generation.running_batch import RunningBatch
from ..hf.heads.facts import FACTS
from ..hf.patching.runner import Runner
from ..hf.text.chat_template import Arguments, without_thinking
from ..hf.text.tokens import encode_text
from .finding import Found

Chat = tuple[Sequence[Message], Context]  # Messages so far, and what has been read.

_ASKING = "{passages}\n\nQuestion: {question}\n\nDoes the text above give the answer to that question? Say Yes or No."
_DOUBT = 0.01  # Added to both probabilities, so that the model is never surer than 100 to 1.

# These turn a match of words into log-odds, like the model's. docs/method.md says how they were chosen.
_EVEN_CLARITY = 0.23
_PER_CLARITY = 30.0
_UNKNOWN_NAME = 10.0


@dataclass(frozen=True)
class Judge:
    runner: Runner
    tokenizer: PreTrainedTokenizerBase
    arguments: Arguments | None

    def holds_the_answer(self, found: Found, passages: str, question: str, earlier: Chat) -> tuple[bool, Context]:
        """With what has now been read. The answer's own prompt starts alike, and can go on from that."""
        odds = -_UNKNOWN_NAME * bool(found.unknown_names)
        if found.is_telling:
            odds += _PER_CLARITY * (found.clarity - _EVEN_CLARITY)
        if abs(odds) > -math.log(_DOUBT) or not self._can_tell:
            return odds >= 0, earlier[1]
        own, context = self._models_odds(passages, question, earlier)
        return odds + own >= 0, context

    @functools.cached_property
    def _can_tell(self) -> bool:
        """A small model gives the same reply whatever it is shown. It has a vote only if it passes this trial."""
        *given, (_, unanswered, _) = FACTS[:4]
        text = " ".join(fact for fact, _, _ in given)
        yes, context = self._models_odds(text, given[1][1], ((), Context(self.runner.new_history())))
        no, _ = self._models_odds(text, unanswered, ((), context))
        return min(yes, -no) > 1

    def _models_odds(self, passages: str, question: str, earlier: Chat) -> tuple[float, Context]:
        messages, known = earlier
        asking = {"role": "user", "content": _ASKING.format(passages=passages, question=question)}
        ids = encode_chat(
            self.tokenizer, [*messages, asking], arguments=without_thinking(self.tokenizer, self.arguments)
        )
        start = known.start_for(ids)
        batch = RunningBatch(self.runner, self.tokenizer, origin=start)
        (row,) = batch.add([Request.to_read(ids).after(start)])
        list(require_sound(batch.run()))
        assert row.logits is not None
        probabilities = row.logits.softmax(-1)
        yes, no = (float(probabilities[encode_text(self.tokenizer, word)[0]]) for word in ("Yes", "No"))
        return math.log((yes + _DOUBT) / (no + _DOUBT)), row.context()


def is_unrelated(found: Found) -> bool:
    """Whether a message has so little in common with the text that it is likely about something else."""
    return found.clarity < _EVEN_CLARITY
