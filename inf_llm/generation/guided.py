"""Structured output. llguidance is imported only when a request asks for it."""

from __future__ import annotations

import copy
import functools
import re
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..chat_format.call_parser import function_of
from ..chat_format.dialect import dialect_of
from ..chat_format.grammars import check_schema, require_safe
from ..chat_format.reply_grammar import ReplyPlan, reply_grammar
from ..chat_format.reply_parser import PROMPT_TAIL
from ..hf.text.tokens import decode
from ..kernels.pages import to_device
from ..system.extras import require
from .pickers import FAILED, Picker, greedy
from .request import Request

_USUAL_SECONDS = 0.002  # To find the tokens that a grammar allows.

if TYPE_CHECKING:
    from llguidance import LLTokenizer


_MARKER = re.compile(r"<.+>|\[.+\]")


def grammar_for(
    tokenizer: PreTrainedTokenizerBase, request: Request, answer: str | None, must_call: bool, opens_reply: bool = True
) -> str | None:
    """Of a whole reply, given that of its `answer`: a chat's may reason first, and may call the request's tools."""
    if answer:
        require_safe(answer)
    if not request.is_chat:
        return answer
    dialect = dialect_of(tokenizer)
    reasoning = dialect.reasoning if opens_reply else None
    if not (request.tools or reasoning):
        return answer
    if request.tools and not dialect.calls:
        raise ValueError("this model's format for calls can be read, but not enforced")
    for tool in request.tools:
        check_schema(function_of(tool).get("parameters"))
    prompt_end = decode(tokenizer, request.prompt[-PROMPT_TAIL:])
    plan = ReplyPlan(answer, prompt_end, reasoning, dialect.calls, request.tools, must_call, request.max_calls == 1)
    if request.tools:
        require_safe(reply_grammar(plan, {}))
    return reply_grammar(
        plan, {text: token for text, token in tokenizer.get_added_vocab().items() if _MARKER.fullmatch(text)}
    )


class GuidedPicker:
    """Chooses only among the tokens that the grammar allows. If it gives up, `error` says why."""

    def __init__(self, grammar: str, tokenizer: PreTrainedTokenizerBase, end_tokens: frozenset[int]) -> None:
        self.error: str | None = None
        self._picker: Picker = greedy
        self.excess_seconds = 0.0  # At the last token.
        self._matcher = require("llguidance", "serve").LLMatcher(
            _vocabulary(tokenizer, end_tokens), grammar, log_level=0
        )
        if self._matcher.is_error():
            raise ValueError(f"the output format cannot be used: {self._matcher.get_error()}")

    def around(self, picker: Picker) -> GuidedPicker:
        """A copy for one row, which lets `picker` choose."""
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        twin._picker = picker
        return twin

    def __call__(self, logits: Tensor, reply: Sequence[int]) -> Tensor:
        began = time.monotonic()
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)[: len(logits)] > 0
        self.excess_seconds = max(time.monotonic() - began - _USUAL_SECONDS, 0)
        if not self._matcher.is_error() and allowed.any():
            allowed = torch.nn.functional.pad(allowed, (0, len(logits) - len(allowed)))
            token = self._picker(logits.masked_fill(to_device(~allowed, logits.device), -torch.inf), reply)
            if self._matcher.consume_token(int(token)) or not logits.max().isfinite():
                return token
        self.error = f"the output format cannot be followed: {self._matcher.get_error()}"
        return to_device([FAILED], logits.device)[0]


@functools.lru_cache(maxsize=1)
def _vocabulary(tokenizer: PreTrainedTokenizerBase, end_tokens: frozenset[int]) -> LLTokenizer:
    known = sorted(token for token in end_tokens if token < len(tokenizer))
    vocabulary: LLTokenizer = require("llguidance.hf", "serve").from_tokenizer(tokenizer, eos_token=known or None)
    return vocabulary
