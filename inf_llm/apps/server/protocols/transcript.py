"""Chat messages that are put together from another protocol's parts, and remember where each part came from."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ....sources.citations import Citation
from ....storage.json_files import Json
from ..history import without_billing_line

_BETWEEN = "\n\n"


class _Origin(NamedTuple):
    """Characters `start` to `end` of message number `message` stood `where` this says in the request."""

    message: int
    start: int
    end: int
    where: Json


@dataclass
class _Draft:
    """One message. Its `parts` will be `length` characters long when they are joined."""

    fields: Json
    parts: list[str] = field(default_factory=list)
    length: int = 0
    thoughts: list[str] = field(default_factory=list)

    def add(self, text: str) -> None:
        if text:
            self.length += len(_BETWEEN) * bool(self.parts) + len(text)
            self.parts.append(text)

    def finished(self) -> Json:
        reasoning = {"reasoning_content": _BETWEEN.join(self.thoughts)} if self.thoughts else {}
        return self.fields | {"content": _BETWEEN.join(self.parts)} | reasoning


class Transcript:
    """Adjacent parts of one role make one message."""

    def __init__(self) -> None:
        self._drafts: list[_Draft] = []
        self._origins: list[_Origin] = []
        self._called: dict[str | None, str] = {}  # The tool's name for each call's id.

    @functools.cached_property
    def messages(self) -> list[Json]:
        """In the shape of OpenAI's chat completions, once all has been said."""
        return [draft.finished() for draft in self._drafts]

    def say(self, role: str, text: str, where: Json | None = None) -> None:
        shown = without_billing_line(text) if role == "system" else text
        if text and not shown:
            return
        draft = self._open(role)
        draft.add(shown)
        if where is not None and shown == text:
            self._origins.append(_Origin(len(self._drafts) - 1, draft.length - len(text), draft.length, where))

    def think(self, text: str) -> None:
        self._open("assistant").thoughts += filter(None, [text])

    def call(self, call_id: str, name: str, arguments: object) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._open("assistant").fields.setdefault("tool_calls", []).append(call)
        self._called[call_id] = name

    def open_result(self, call_id: str | None) -> None:
        """What the role "tool" says next is the result of that call. Some templates need the tool's name."""
        self._drafts.append(_Draft({"role": "tool", "tool_call_id": call_id, "name": self._called.get(call_id)}))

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

    def _open(self, role: str) -> _Draft:
        if not self._drafts or self._drafts[-1].fields["role"] != role:
            self._drafts.append(_Draft({"role": role}))
        return self._drafts[-1]
