"""What a record of `inf-llm generate` may ask for itself, in OpenAI's words."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...chat_format import grammars
from ...generation.pickers import Picker, Sampler
from ...generation.request import check_stops
from ...settings.checks import require_count
from ...storage.json_files import Json, Record

_NUMBERS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_OPTIONS = (
    *_NUMBERS,
    "top_k",
    "seed",
    "max_tokens",
    "max_completion_tokens",
    "max_new_tokens",
    "stop",
    "response_format",
)
_PROMPTS = ("prompt", "messages", "tools", "chat_template_kwargs")
_BATCH_ROUTES = ("/v1/chat/completions", "/v1/completions")
# With these values, the other fields of a request change nothing.
_USUAL = {"n": 1, "tool_choice": "auto", "parallel_tool_calls": True}
_LABELS = ("model", "user", "metadata", "store")
_NEVER_DATA = ("tool_choice", "logit_bias", "logprobs", "top_logprobs")


@dataclass(frozen=True)
class RecordOptions:
    """The command's."""

    max_new_tokens: int
    stop: Sequence[str]
    temperature: float
    top_p: float
    seed: int | None


@dataclass(frozen=True)
class OwnOptions:
    """`fields` are the record's, or its `body` if it is a line of an OpenAI batch. `grammar` is for its answer."""

    fields: Json
    max_new_tokens: int
    stop: Sequence[str]
    sampling: dict[str, Any]
    grammar: str | None

    def picker(self, prompt: Sequence[int]) -> Picker:
        return Sampler(**self.sampling, prompt=prompt)


def has_options(record: Record) -> bool:
    return any(record.fields.get(name) is not None for name in _OPTIONS)


def own_options(record: Record, options: RecordOptions, number: int) -> OwnOptions:
    """What the record names wins over the command's."""
    fields = {name: value for name, value in _request_in(record).items() if value is not None}
    limits = (fields[name] for name in ("max_completion_tokens", "max_tokens", "max_new_tokens") if name in fields)
    max_new_tokens = next(limits, options.max_new_tokens)
    require_count("its max_tokens", max_new_tokens, 1)
    if not isinstance(stop := fields.get("stop", options.stop), str | list | tuple):
        raise ValueError(f"its stop must be one or more strings, not {stop!r}")
    grammar = grammars.of_a_response_format(fields["response_format"]) if "response_format" in fields else None
    seed = None if options.seed is None else options.seed + number
    sampling = {"temperature": options.temperature, "top_p": options.top_p, "seed": seed} | _sampling_in(fields)
    return OwnOptions(fields, max_new_tokens, check_stops(stop), sampling, grammar)


def _request_in(record: Record) -> Json:
    if record.problem:
        raise ValueError(record.problem)
    fields = record.fields
    others: Sequence[str] = _NEVER_DATA
    if isinstance(fields.get("body"), dict) and not fields.keys() & {"prompt", "messages"}:
        if fields.get("url", _BATCH_ROUTES[0]) not in _BATCH_ROUTES:
            raise ValueError(f"its url must be {' or '.join(_BATCH_ROUTES)}")
        fields = fields["body"]
        others = [name for name in fields if name not in (*_OPTIONS, *_PROMPTS, *_LABELS)]
    for name in others:
        if fields.get(name) and fields[name] != _USUAL.get(name):
            raise ValueError(f"its {name} is not supported here; `inf-llm serve` may take it")
    return fields


def _sampling_in(fields: Json) -> dict[str, Any]:
    named = {name: fields[name] for name in (*_NUMBERS, "top_k", "seed") if name in fields}
    for name, value in named.items():
        if name in ("top_k", "seed"):
            require_count(f"its {name}", value, 0)
        elif type(value) not in (int, float) or not math.isfinite(value):
            raise ValueError(f"its {name} must be a number, not {value!r}")
    if named.get("repetition_penalty", 1) <= 0 or not 0 <= named.get("min_p", 0) <= 1:
        raise ValueError("its repetition_penalty must be above 0, and its min_p from 0 to 1")
    return named
