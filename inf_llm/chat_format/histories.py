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


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Later ones become the user's. Moved to the front, each would change how the history starts."""
    count = next((place for place, message in enumerate(messages) if message["role"] != "system"), len(messages))
    later = [{**each, "role": "user"} if each["role"] == "system" else each for each in messages[count:]]
    return _joined(messages[:count]) + later


def plainer(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """For a template that refuses them: ever plainer forms that say the same."""
    yield _joined(messages)
    messages = _joined(with_one_system_message(messages))
    yield messages
    with_short_ids = list(map(_with_short_ids, messages))
    yield with_short_ids
    yield list(_one_call_at_a_time(with_short_ids))
    yield _in_plain_turns(messages)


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


def _in_plain_turns(messages: Sequence[Message]) -> list[Message]:
    """The user and the assistant in turn, with calls and their results as text."""
    turns = _joined(list(map(_as_text, messages)))
    first = int(turns[0]["role"] == "system")
    if first == len(turns) or turns[first]["role"] != "user":
        turns.insert(first, {"role": "user", "content": "Go on."})
    return turns


def _as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"The result of {message.get('name') or 'a tool'}:\n{message['content']}"}
    calls = (json.dumps(call.get("function"), ensure_ascii=False) for call in message.get("tool_calls", ()))
    return {"role": message["role"], "content": "\n".join(filter(None, (message["content"], *calls)))}


def _joined(messages: Sequence[Message]) -> list[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        earlier = runs[-1][-1] if runs else None
        if earlier and earlier["role"] == message["role"] != "tool" and not earlier.get("tool_calls"):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_as_one(run) for run in runs]


def _as_one(run: Sequence[Message]) -> Message:
    fields = {name: value for message in run for name, value in message.items()}
    return fields | {"content": "\n\n".join(message["content"] for message in run)}
