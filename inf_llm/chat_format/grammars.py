"""From a request's output format to a grammar that is safe to follow."""

from __future__ import annotations

import functools
import json
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from ..system.extras import require
from .reply_grammar import SPACING, loosened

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


def of_a_response_format(given: object) -> str | None:
    """In OpenAI's shape. Unless it is strict, what cannot be enforced of a schema is left to the model."""
    kind = given.get("type") if isinstance(given, Mapping) else None
    if not isinstance(given, Mapping) or kind not in ("text", "json_object", "json_schema"):
        raise ValueError("response_format must have the type text, json_object or json_schema")
    if kind != "json_schema":
        return of_a_schema({"type": "object"}) if kind == "json_object" else None
    if not isinstance(described := given.get("json_schema"), Mapping):
        raise ValueError("response_format needs a json_schema")
    return of_a_schema(described.get("schema") or {}, bool(described.get("strict")))


def of_a_schema(schema: object, is_strict: bool = True) -> str:
    text = schema if isinstance(schema, str) else json.dumps(schema)
    _require_at_most(len(text), 4 * MAX_CHARS, "characters with white space")
    check_schema(parsed := json.loads(text))
    text = text if is_strict else json.dumps(loosened(parsed))
    return str(_matcher().grammar_from_json_schema(text, defaults=SPACING | {"lenient": not is_strict}))


def of_a_pattern(pattern: str) -> str:
    _require_at_most(len(pattern), MAX_PATTERN_CHARS, "characters in a pattern")
    return str(_matcher().grammar_from_regex(pattern))


def of_choices(choices: Sequence[str]) -> str:
    _require_at_most(len(choices), MAX_CHOICES, "choices")
    _require_at_most(sum(map(len, choices)), MAX_CHARS, "characters")
    return str(_matcher().grammar_from_lark("start: " + " | ".join(map(json.dumps, choices))))


def _matcher() -> Any:
    return require("llguidance", "serve").LLMatcher


def require_safe(grammar: str) -> None:
    """It must name no token by its id."""
    _require_at_most(len(grammar), MAX_CHARS, "characters")
    with _trying:
        if not _is_built_in_time(grammar):
            raise ValueError(f"the output format is too complex: it cannot be built in {_CPU_SECONDS} s")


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
        raise ValueError(f"the output format has more than the limit of {limit:,} {what}")


@functools.lru_cache(maxsize=64)
def _is_built_in_time(grammar: str) -> bool:
    try:
        command = [sys.executable, "-P", "-c", _TRIAL]
        subprocess.run(command, input=grammar.encode(), timeout=_WALL_SECONDS, capture_output=True, check=True)
    except subprocess.CalledProcessError:
        return False
    except subprocess.TimeoutExpired as error:
        raise ValueError(f"the output format could not be built in {_WALL_SECONDS} s") from error
    return True
