"""Replies of Anthropic's Messages API."""

from __future__ import annotations

import uuid
from collections.abc import Sequence

from ....storage.json_files import Json
from ..engine import Job
from ..errors import ApiError
from .blocks import Block, BlockReply
from .messages_request import Messages, Translation

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    def __init__(self, jobs: Sequence[Job], body: Messages, translation: Translation, model_name: str) -> None:
        super().__init__(jobs)
        self._body = body
        self._transcript = translation.transcript
        self._header = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model_name}

    def whole(self) -> Json:
        return self._header | {
            "content": list(map(self._content, self._blocks)),
            **self._ending(),
            "usage": self._usage(),
        }

    def _began(self) -> list[Json]:
        so_far: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        return [{"type": "message_start", "message": self._header | so_far}]

    def _opened(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": self._content(block)}]

    def _grew(self, block: Block, text: str) -> list[Json]:
        kind, name = _DELTAS[block.kind]
        return [_delta(block, {"type": kind, name: text})] if self._is_shown(block) else []

    def _cited(self, block: Block) -> list[Json]:
        block.notes = [
            {
                "type": "char_location",
                "cited_text": source["text"],
                "document_index": source["document_index"],
                "document_title": source["document_title"],
                "start_char_index": source["start"],
                "end_char_index": source["end"],
            }
            for source in self._sources()
            if "document_index" in source
        ]
        return [_delta(block, {"type": "citations_delta", "citation": note}) for note in block.notes]

    def _closed(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def _ended(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._ending(), "usage": self._usage()}, {"type": "message_stop"}]

    def _failure(self, error: ApiError) -> list[Json]:
        return [error.for_anthropic]

    def _content(self, block: Block) -> Json:
        """So far."""
        if block.call:
            arguments = dict(block.call.arguments) if block.parts else {}
            return {"type": "tool_use", "id": block.call_id, "name": block.call.name, "input": arguments}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text if self._is_shown(block) else "", "signature": ""}
        return {"type": "text", "text": block.text} | ({"citations": block.notes} if block.notes else {})

    def _is_shown(self, block: Block) -> bool:
        return block.kind != "reasoning" or self._body.thinking.display != "omitted"

    def _sources(self) -> list[Json]:
        return sorted(self._transcript.placed(self._last.sources), key=lambda source: -source["score"])

    def _ending(self) -> Json:
        last = self._last
        reason = "stop_sequence" if last.stop_string else "tool_use" if self._calls else "end_turn"
        if last.finish_reason == "length":
            reason = "max_tokens" if self._generated >= self._body.max_tokens else "model_context_window_exceeded"
        ours = {"sources": self._sources()} if self._body.include_sources else {}
        return {"stop_reason": reason, "stop_sequence": last.stop_string} | ours

    def _usage(self) -> Json:
        """Here the cached tokens are not among the input's."""
        tokens = self.tokens
        return {
            "input_tokens": tokens["prompt"] - tokens["cached"],
            "cache_read_input_tokens": tokens["cached"],
            "cache_creation_input_tokens": 0,
            "output_tokens": tokens["completion"],
        }


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
