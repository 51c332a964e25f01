"""Chat messages that are put together from another protocol's parts, and remember where each part came from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ....sources.citations import Citation
from ....storage.json_files import Json

_BETWEEN = "\n\n"


class _Origin(NamedTuple):
    """Characters `start` to `end` of message number `message` stood `where` this says in the request."""

    message: int
    start: int
    end: int
    where: Json


@dataclass
class Transcript:
    """`messages` have the shape of OpenAI's chat completions. Adjacent parts of one role make one message."""

    messages: list[Json] = field(default_factory=list)
    _origins: list[_Origin] = field(default_factory=list)

    def say(self, role: str, text: str, where: Json | None = None) -> None:
        self._append(self._open(role), text, where)

    def think(self, text: str) -> None:
        message = self._open("assistant")
        message["reasoning_content"] = _BETWEEN.join(filter(None, (message.get("reasoning_content"), text)))

    def call(self, call_id: str, name: str, arguments: object) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._open("assistant").setdefault("tool_calls", []).append(call)

    def open_result(self, call_id: str | None) -> None:
        """What the role "tool" says next is the result of that call. Some templates need the tool's name."""
        calls = (call for message in reversed(self.messages) for call in message.get("tool_calls", ()))
        name = next((call["function"]["name"] for call in calls if call["id"] == call_id), None)
        self.messages.append({"role": "tool", "tool_call_id": call_id, "name": name, "content": ""})

    def placed(self, citations: Sequence[Citation]) -> Iterator[Json]:
        """Each as characters of the request's own part."""
        for citation in citations:
            for origin in self._origins:
                start = max(citation.start, origin.start)
                end = min(citation.end, origin.end)
                if origin.message == citation.message and start < end:
                    text = self.messages[origin.message]["content"][start:end]
                    span = {"start": start - origin.start, "end": end - origin.start}
                    yield origin.where | span | {"score": citation.score, "text": text}

    def _open(self, role: str) -> Json:
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": ""})
        return self.messages[-1]

    def _append(self, message: Json, text: str, where: Json | None) -> None:
        message["content"] += _BETWEEN * bool(message["content"] and text) + text
        if where is not None:
            end = len(message["content"])
            self._origins.append(_Origin(len(self.messages) - 1, end - len(text), end, where))
