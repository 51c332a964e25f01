"""Chat messages, checked and put in the shape that templates expect."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]


def check_messages(messages: object) -> list[Message]:
    """A message with tool calls may have no content. Their arguments may be JSON text, as OpenAI sends them."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("messages must be a list with at least one message")
    checked: list[Message] = []
    for i, message in enumerate(messages):
        if isinstance(message, Mapping) and message.get("tool_calls"):
            message = {**message, "content": message.get("content") or "", "tool_calls": _calls(message, i)}
        if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
            raise ValueError(f"message {i} must have a 'role' and a 'content', both strings")
        checked.append(message)
    return checked


def given_texts(prompt: str | Sequence[Message]) -> str | list[str]:
    return prompt if isinstance(prompt, str) else [message.get("content") or "" for message in prompt]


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
