"""Structured output. llguidance is imported only when a request asks for it."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..extras import require
from ..generation.pickers import Picker
from ..kernels.pages import to_device
from .schemas import ApiError, Generation

_MAX_GRAMMAR = 2**18


def find_grammar(body: Generation) -> str | None:
    formats = body.response_format
    asked = [formats.type != "text", body.guided_json is not None, bool(body.guided_regex), bool(body.guided_choice)]
    if not any(asked):
        return None
    if sum(asked) > 1:
        raise ApiError(400, "give only one of response_format, guided_json, guided_regex and guided_choice")
    matcher = require("llguidance", "serve").LLMatcher
    if body.guided_regex:
        grammar = matcher.grammar_from_regex(body.guided_regex)
    elif body.guided_choice:
        grammar = matcher.grammar_from_lark("start: " + " | ".join(map(json.dumps, body.guided_choice)))
    else:
        if formats.type == "json_schema" and formats.json_schema is None:
            raise ApiError(400, "response_format needs a json_schema", "response_format")
        schema = formats.json_schema.definition if formats.json_schema else body.guided_json
        schema = json.loads(schema) if isinstance(schema, str) else {"type": "object"} if schema is None else schema
        # Left free to add white space, a small model may never stop adding it.
        spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        grammar = matcher.grammar_from_json_schema(json.dumps(schema), defaults=spacing)
    if len(grammar) > _MAX_GRAMMAR:
        raise ApiError(400, f"the output format is longer than {_MAX_GRAMMAR:,} characters")
    return str(grammar)


class GuidedPicker:
    """Lets `picker` choose only among the tokens that the grammar allows. If it gives up, `error` says why."""

    def __init__(self, picker: Picker, grammar: str, tokenizer: PreTrainedTokenizerBase) -> None:
        self.error: str | None = None
        self._picker = picker
        self._vocabulary = _vocabulary(tokenizer)
        self._matcher = require("llguidance", "serve").LLMatcher(self._vocabulary, grammar, log_level=0)
        if self._matcher.is_error():
            raise ApiError(400, f"the output format cannot be used: {self._matcher.get_error()}")

    def __call__(self, logits: Tensor, reply: Sequence[int]) -> Tensor:
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)[: len(logits)] > 0
        if not self._matcher.is_error() and allowed.any():
            allowed = torch.nn.functional.pad(allowed, (0, len(logits) - len(allowed)))
            token = self._picker(logits.masked_fill(to_device(~allowed, logits.device), -torch.inf), reply)
            if self._matcher.consume_token(int(token)):
                return token
        self.error = f"the output format cannot be followed: {self._matcher.get_error()}"
        return to_device([self._vocabulary.eos_token], logits.device)[0]


@functools.lru_cache(maxsize=1)
def _vocabulary(tokenizer: PreTrainedTokenizerBase) -> Any:
    return require("llguidance.hf", "serve").from_tokenizer(tokenizer)
