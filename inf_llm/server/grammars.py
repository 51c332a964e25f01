"""From a request's output format to a grammar that is safe to follow."""

from __future__ import annotations

import functools
import json
import subprocess
import sys
import threading

from ..chat_format.reply_grammar import SPACING
from ..system.extras import require
from .errors import ApiError
from .schemas import Generation

MAX_CHARS = 2**18
MAX_PATTERN_CHARS = 2**14
MAX_CHOICES = 10_000
MAX_DEPTH = 100
MAX_REFERENCES = 500
_CPU_SECONDS = 0.5
_WALL_SECONDS = 20

# llguidance can overflow its stack or run for minutes, and a thread survives neither. So a process tries it first.
_TRIAL = f"""
import os, signal, sys, llguidance
grammar = sys.stdin.buffer.read().decode()
if os.name == "posix":
    signal.setitimer(signal.ITIMER_PROF, {_CPU_SECONDS})
llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0).compute_logit_bias()
"""
_trying = threading.Lock()


def answer_grammar(body: Generation) -> str | None:
    """For the one output format that the request may name."""
    formats = body.response_format
    others = body.structured_outputs
    if formats.type == "json_schema" and formats.json_schema is None:
        raise ApiError(400, "response_format needs a json_schema", "response_format")
    objects = [{"type": "object"} for is_asked in (formats.type == "json_object", others.json_object) if is_asked]
    described = formats.json_schema.definition if formats.json_schema and formats.type == "json_schema" else None
    schemas = [each for each in (described, body.guided_json, others.schema_, *objects) if each is not None]
    patterns = [each for each in (body.guided_regex, others.regex) if each]
    choices = [each for each in (body.guided_choice, others.choice) if each]
    if not (schemas or patterns or choices):
        return None
    if len([*schemas, *patterns, *choices]) > 1:
        raise ApiError(
            400, "give only one of response_format, structured_outputs, guided_json, guided_regex and guided_choice"
        )

    matcher = require("llguidance", "serve").LLMatcher
    if patterns:
        _require_at_most(len(patterns[0]), MAX_PATTERN_CHARS, "characters in a pattern")
        return str(matcher.grammar_from_regex(patterns[0]))
    if choices:
        _require_at_most(len(choices[0]), MAX_CHOICES, "choices")
        _require_at_most(sum(map(len, choices[0])), MAX_CHARS, "characters")
        return str(matcher.grammar_from_lark("start: " + " | ".join(map(json.dumps, choices[0]))))
    text = schemas[0] if isinstance(schemas[0], str) else json.dumps(schemas[0])
    _require_at_most(len(text), 4 * MAX_CHARS, "characters with white space")
    check_schema(json.loads(text))
    return str(matcher.grammar_from_json_schema(text, defaults=SPACING))


def require_safe(grammar: str) -> None:
    """It must name no token by its id."""
    _require_at_most(len(grammar), MAX_CHARS, "characters")
    with _trying:
        if not _is_built_in_time(grammar):
            raise ApiError(400, f"the output format is too complex: it cannot be built in {_CPU_SECONDS} s")


def check_schema(schema: object) -> None:
    references = set()
    level = [schema]
    depth = 0
    while level := [x for x in level if isinstance(x, dict | list)]:
        depth += 1
        _require_at_most(depth, MAX_DEPTH, "levels")
        for node in (node for node in level if isinstance(node, dict)):
            if isinstance(node.get("$ref"), str):
                references.add(node["$ref"])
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
