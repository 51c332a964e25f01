"""From a request's output format to a grammar that is safe to follow."""

from __future__ import annotations

import functools
import json
import subprocess
import sys
import threading

from ..extras import require
from .errors import ApiError
from .schemas import Generation

MAX_CHARS, MAX_PATTERN_CHARS, MAX_CHOICES = 2**18, 2**14, 10_000
MAX_DEPTH, MAX_REFERENCES = 100, 500
_CPU_SECONDS, _WALL_SECONDS = 0.5, 20

# llguidance can overflow its stack or run for minutes, and a thread survives neither. So a process tries it first.
_TRIAL = f"""
import os, signal, sys, llguidance
grammar = sys.stdin.buffer.read().decode()
if os.name == "posix":
    signal.setitimer(signal.ITIMER_PROF, {_CPU_SECONDS})
llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0).compute_logit_bias()
"""
_trying = threading.Lock()


def find_grammar(body: Generation) -> str | None:
    formats = body.response_format
    asked = [formats.type != "text", body.guided_json is not None, bool(body.guided_regex), bool(body.guided_choice)]
    if not any(asked):
        return None
    if sum(asked) > 1:
        raise ApiError(400, "give only one of response_format, guided_json, guided_regex and guided_choice")
    matcher = require("llguidance", "serve").LLMatcher
    if body.guided_regex:
        _require_at_most(len(body.guided_regex), MAX_PATTERN_CHARS, "characters in a pattern")
        grammar = matcher.grammar_from_regex(body.guided_regex)
    elif body.guided_choice:
        _require_at_most(len(body.guided_choice), MAX_CHOICES, "choices")
        _require_at_most(sum(map(len, body.guided_choice)), MAX_CHARS, "characters")
        grammar = matcher.grammar_from_lark("start: " + " | ".join(map(json.dumps, body.guided_choice)))
    else:
        if formats.type == "json_schema" and formats.json_schema is None:
            raise ApiError(400, "response_format needs a json_schema", "response_format")
        schema = formats.json_schema.definition if formats.json_schema else body.guided_json
        text = schema if isinstance(schema, str) else json.dumps({"type": "object"} if schema is None else schema)
        _require_at_most(len(text), 4 * MAX_CHARS, "characters with white space")
        _check_schema(json.loads(text))
        # Left free to add white space, a small model may never stop adding it.
        spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        grammar = matcher.grammar_from_json_schema(text, defaults=spacing)
    _require_at_most(len(grammar), MAX_CHARS, "characters")
    with _trying:
        if not _is_built_in_time(grammar):
            raise ApiError(400, f"the output format is too complex: it cannot be built in {_CPU_SECONDS} s")
    return str(grammar)


def _check_schema(schema: object) -> None:
    references, level, depth = set(), [schema], 0
    while level := [x for x in level if isinstance(x, dict | list)]:
        _require_at_most(depth := depth + 1, MAX_DEPTH, "levels")
        for node in (node for node in level if isinstance(node, dict)):
            references |= {node["$ref"]} if isinstance(node.get("$ref"), str) else set()
            if isinstance(node.get("pattern"), str):
                _require_at_most(len(node["pattern"]), MAX_PATTERN_CHARS, "characters in a pattern")
        level = [child for node in level for child in (node.values() if isinstance(node, dict) else node)]
    _require_at_most(len(references), MAX_REFERENCES, "different references")


def _require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ApiError(400, f"the output format has more than the limit of {limit:,} {what}")


@functools.lru_cache(maxsize=64)
def _is_built_in_time(grammar: str) -> bool:
    try:
        command = [sys.executable, "-P", "-c", _TRIAL]
        subprocess.run(command, input=grammar.encode(), timeout=_WALL_SECONDS, capture_output=True, check=True)
    except subprocess.CalledProcessError:
        return False
    except subprocess.TimeoutExpired as error:
        raise ApiError(400, f"the output format could not be built in {_WALL_SECONDS} s") from error
    return True
