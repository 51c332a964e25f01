"""From the text of one call of a tool to its name and arguments."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils.chat_parsing import parse_response

from ..storage.json_files import Json
from .reply_formats import Field, ToolCall

Schema = Mapping[str, Any]  # A JSON schema.
Tool = Schema  # Of a function, in OpenAI's shape.

NO_ANCHOR = "\ufdd0"  # A noncharacter: what is parsed is the reply alone.
_MAX_REFERENCES = 16  # In a row. A schema may refer to itself.


def function_of(tool: Tool) -> Schema:
    function: Schema = tool.get("function", tool)
    return function


def parse_calls(text: str, field: Field, tools: Sequence[Tool]) -> tuple[ToolCall, ...]:
    """None if the text is malformed, or names a tool that was not offered."""
    template = {"start_anchor": NO_ANCHOR, "fields": {"calls": field | {"repeats": True}}}
    try:
        found = parse_response(text, template, prefix="", tools=list(map(_with_plain_types, tools)))["calls"]
        calls = tuple(_call(each) for value in found for each in (value if isinstance(value, list) else [value]))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return ()
    offered = [function_of(tool).get("name") for tool in tools]
    return calls if all(call.name in offered for call in calls) else ()


def resolved(schema: Any, root: Schema, depth: int = 0) -> Any:
    """A value's schema with the references at its top followed, so that its type can be seen."""
    if not isinstance(schema, Mapping) or depth > _MAX_REFERENCES:
        return schema
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference.startswith("#"):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key.replace("~1", "/").replace("~0", "~"), {}) if isinstance(target, Mapping) else {}
        return resolved(target, root, depth + 1)
    parts = list(schema.get("allOf") or ())
    if len(parts) == 1:
        return resolved(parts[0], root, depth + 1)
    unions = (name for name in ("anyOf", "oneOf") if name in schema)
    return {**schema, **{name: [resolved(each, root, depth + 1) for each in schema[name]] for name in unions}}


def _with_plain_types(tool: Tool) -> Tool:
    """transformers reads an argument that is written as text by its type, but follows no references."""
    function = function_of(tool)
    parameters = function.get("parameters") or {}
    properties = {key: resolved(schema, parameters) for key, schema in parameters.get("properties", {}).items()}
    return {"function": {"name": function.get("name"), "parameters": {"properties": properties}}}


def _call(parsed: Json) -> ToolCall:
    call = parsed.get("function", parsed)
    name = call["name"]
    arguments = call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):  # As OpenAI's API has them, and so some of what models were trained on.
        arguments = json.loads(arguments)
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    return ToolCall(name, arguments)
