"""Chat messages, checked and put in the shape that templates expect."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]
_MEDIA = {"image_url": "a picture", "image": "a picture", "input_audio": "sound", "file": "a file"}


def check_messages(messages: object) -> list[Message]:
    """A message with tool calls may have no content. Their arguments may be JSON text, as OpenAI sends them."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("messages must be a list with at least one message")
    checked: list[Message] = []
    for i, message in enumerate(messages):
        if isinstance(message, Mapping) and isinstance(message.get("content"), list):
            message = {**message, "content": _text_of_parts(message["content"], i)}
        if isinstance(message, Mapping) and message.get("tool_calls"):
            message = {**message, "content": message.get("content") or "", "tool_calls": _calls(message, i)}
        if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
            raise ValueError(f"message {i} must have a 'role' and a 'content', both strings")
        checked.append(message)
    return checked


def _text_of_parts(content: Sequence[Any], number: int) -> str:
    """Of message `number`."""
    texts = []
    for part in content:
        kind = str(part.get("type")) if isinstance(part, Mapping) else ""
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            what = f"{_MEDIA[kind]} ({kind})" if kind in _MEDIA else f"a part of the type {kind!r} with no text"
            raise ValueError(f"message {number} has {what}, and only text can be read")
        texts.append(part[kind])
    return "\n".join(texts)


def in_strings(change: Callable[[str], str], value: Any) -> Any:
    """A copy of some JSON, with each of its strings changed."""
    if isinstance(value, Mapping):
        return {in_strings(change, key): in_strings(change, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [in_strings(change, each) for each in value]
    return change(value) if isinstance(value, str) else value


def given_texts(prompt: str | Sequence[Message]) -> str | list[str]:
    return prompt if isinstance(prompt, str) else [message["content"] for message in check_messages(prompt)]


def _calls(message: Message, number: int) -> list[Message]:
    calls: list[Message] = []
    try:
        for call in message["tool_calls"]:
            name = call["function"]["name"]
            arguments = call["function"].get("arguments") or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            calls.append({"type": "function", **call, "function": {"name": str(name), "arguments": arguments}})
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(
            f"each tool call of message {number} needs a function with a name and JSON arguments"
        ) from error
    return calls
