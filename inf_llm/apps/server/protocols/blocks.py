"""A reply as the Messages API and the Responses API both see it: a row of blocks of reasoning, text and calls."""

from __future__ import annotations

import json
import secrets
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ....chat_format.reply_formats import ToolCall
from ....generation.request import Piece
from ....storage.json_files import Json
from ..engine import Event, Job
from .reply import Reply


def call_id() -> str:
    """Mistral's templates take only nine letters or digits."""
    return secrets.token_hex(5)[:9]


@dataclass
class Block:
    """`kind` is reasoning, text or call. A call's text is its arguments. `notes` are citations."""

    index: int
    kind: str
    call: ToolCall | None = None
    parts: list[str] = field(default_factory=list)
    notes: list[Json] = field(default_factory=list)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    call_id: str = field(default_factory=call_id)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockReply(Reply):
    """Calls wait for the end, so that the text is still open when its sources are known."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        super().__init__(jobs)
        self._blocks: list[Block] = []
        self._calls: list[ToolCall] = []
        self._has_begun = False
        self._reasoned = 0  # Tokens.
        self._last = Piece(0, "", None)

    def _chunks(self, event: Event) -> list[Json]:
        piece = self._last = event.piece
        chunks = [] if self._has_begun else self._began()
        self._has_begun = True
        self._reasoned += bool(piece.reasoning)
        self._calls += piece.tool_calls
        for kind, text in (("reasoning", piece.reasoning), ("text", piece.text)):
            if text:
                chunks += self._write(kind, text)
        if piece.finish_reason:
            chunks += self._finish()
        return chunks

    def _write(self, kind: str, text: str, call: ToolCall | None = None) -> Iterator[Json]:
        if call or not self._blocks or self._blocks[-1].kind != kind:
            yield from self._closed(self._blocks[-1]) if self._blocks else ()
            self._blocks.append(Block(len(self._blocks), kind, call))
            yield from self._opened(self._blocks[-1])
        self._blocks[-1].parts.append(text)
        yield from self._grew(self._blocks[-1], text)

    def _finish(self) -> Iterator[Json]:
        if not (self._blocks or self._calls):
            yield from self._write("text", "")
        if self._blocks and self._blocks[-1].kind == "text":
            yield from self._cited(self._blocks[-1])
        for call in self._calls:
            yield from self._write("call", json.dumps(call.arguments, ensure_ascii=False), call)
        yield from self._closed(self._blocks[-1])
        yield from self._ended()

    @abstractmethod
    def _began(self) -> list[Json]: ...

    @abstractmethod
    def _opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _grew(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def _cited(self, block: Block) -> list[Json]:
        """It adds to the block's notes."""

    @abstractmethod
    def _closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _ended(self) -> list[Json]: ...
