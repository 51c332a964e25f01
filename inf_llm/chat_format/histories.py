"""Histories as the APIs allow them, in the shapes that chat templates take."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .messages import Message


def as_a_call(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """Templates take only functions whose arguments are an object. Whatever else a model once wrote stays in sight."""
    if isinstance(custom := call.get("custom"), Mapping):
        call = {
            "id": call.get("id"),
            "function": {"name": custom.get("name"), "arguments": {"input": custom.get("input")}},
        }
    function = call.get("function")
    if not isinstance(function, Mapping) or not isinstance(written := function.get("arguments"), str) or not written:
        return call
    try:
        arguments = json.loads(written)
    except (ValueError, RecursionError):
        arguments = None
    return {
        **call,
        "function": {**function, "arguments": arguments if isinstance(arguments, dict) else {"input": written}},
    }


def plainer(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """For a template that refuses them: ever plainer forms that say the same."""
    yield _joined(messages)
    messages = _joined(sorted(messages, key=lambda message: message["role"] != "system"))
    yield messages
    messages = list(map(_with_short_ids, messages))
    yield messages
    yield list(_one_call_at_a_time(messages))


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates take only nine letters or digits."""

    def short(name: object) -> str:
        return hashlib.sha256(ascii(name).encode()).hexdigest()[:9]

    if calls := message.get("tool_calls"):
        return {**message, "tool_calls": [{**call, "id": short(call.get("id"))} for call in calls]}
    return {**message, "tool_call_id": short(message["tool_call_id"])} if "tool_call_id" in message else message


def _one_call_at_a_time(messages: Sequence[Message]) -> Iterator[Message]:
    """Each in a message of its own, before the next result."""
    waiting: list[Message] = []
    for message in messages:
        count = 1 if message["role"] == "tool" else len(waiting)
        yield from waiting[:count]
        del waiting[:count]
        if calls := message.get("tool_calls"):
            waiting = [{**message, "tool_calls": calls[:1]}]
            waiting += [{"role": message["role"], "content": "", "tool_calls": [call]} for call in calls[1:]]
        else:
            yield message
    yield from waiting


def _joined(messages: Sequence[Message]) -> list[Message]:
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"] != "tool" and not joined[-1].get("tool_calls"):
            earlier = joined.pop()
            message = {**earlier, **message, "content": f"{earlier['content']}\n\n{message['content']}"}
        joined.append(message)
    return joined
