"""Replies of OpenAI's Responses API."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Sequence
from itertools import count

from ....storage.json_files import Json
from ..engine import Job
from ..errors import ApiError
from .blocks import Block, BlockReply
from .responses_request import Responses, Translation

_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text"}
# The calls that are streamed: their events, and the field that those fill. Any other comes whole with its item.
_STREAMED = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
_REPEATED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "store"),
    *("temperature", "text", "tool_choice", "tools", "top_p", "truncation"),
}


class ResponsesReply(BlockReply):
    """It is given to `keep` when it ends, before the client hears of that."""

    def __init__(
        self,
        jobs: Sequence[Job],
        body: Responses,
        translation: Translation,
        model_name: str,
        keep: Callable[[Json], None],
    ) -> None:
        super().__init__(jobs)
        self._body = body
        self._transcript = translation.transcript
        self._toolbox = translation.toolbox
        self._keep = keep
        self._numbers = count()
        self._header = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": int(time.time())}
        self._header |= body.model_dump(include=_REPEATED, by_alias=True, exclude_none=True) | {"model": model_name}
        self._header |= body.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)

    def whole(self) -> Json:
        is_cut = self._last.finish_reason == "length"
        tokens = self.tokens
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block, self._status(block)) for block in self._blocks],
            "usage": {
                "input_tokens": tokens["prompt"],
                "input_tokens_details": {"cached_tokens": tokens["cached"], "cache_write_tokens": 0},
                "output_tokens": tokens["completion"],
                "output_tokens_details": {"reasoning_tokens": self._reasoned},
                "total_tokens": tokens["prompt"] + tokens["completion"],
            },
        }

    def _began(self) -> list[Json]:
        return [self._event(kind, response=self._response("in_progress")) for kind in ("created", "in_progress")]

    def _opened(self, block: Block) -> list[Json]:
        item = self._item(block, "in_progress")
        if item["type"] in _STREAMED:
            item[_STREAMED[item["type"]][1]] = ""
        elif not block.call:
            item["content"] = []
        added = self._event("output_item.added", output_index=block.index, item=item)
        return [added] if block.call else [added, self._within(block, "content_part.added", part=_part(block))]

    def _grew(self, block: Block, text: str) -> list[Json]:
        if not block.call:
            return [self._within(block, f"{_EVENTS[block.kind]}.delta", delta=text, **_no_logprobs(block))]
        item = self._item(block, "completed")
        if item["type"] not in _STREAMED:
            return []
        event, name = _STREAMED[item["type"]]
        delta = self._within(block, f"{event}.delta", delta=item[name])
        return [delta, self._within(block, f"{event}.done", name=item["name"], **{name: item[name]})]

    def _cited(self, block: Block) -> list[Json]:
        """The protocol can name only a file, so each part of the input is one, and the span is in fields of our own."""
        for source in sorted(self._transcript.placed(self._last.sources), key=lambda source: -source["score"]):
            name = f"input[{source['item']}]" if "item" in source else "instructions"
            citation = {"type": "file_citation", "file_id": name, "filename": name, "index": len(block.text)}
            block.notes.append(citation | source)
        return [
            self._within(block, "output_text.annotation.added", annotation_index=number, annotation=note)
            for number, note in enumerate(block.notes)
        ]

    def _closed(self, block: Block) -> list[Json]:
        events = []
        if not block.call:
            events.append(self._within(block, f"{_EVENTS[block.kind]}.done", text=block.text, **_no_logprobs(block)))
            events.append(self._within(block, "content_part.done", part=_part(block)))
        item = self._item(block, self._status(block))
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def _ended(self) -> list[Json]:
        response = self.whole()
        if self._body.store:
            self._keep(response)
        return [self._event(response["status"], response=response)]

    def _failure(self, error: ApiError) -> list[Json]:
        cause = {"code": "invalid_prompt" if error.status == 400 else "server_error", "message": str(error)}
        began = [] if self._has_begun else self._began()
        return [*began, self._event("failed", response=self._response("failed") | {"error": cause})]

    def _response(self, status: str) -> Json:
        return self._header | {"status": status, "output": [], "error": None, "incomplete_details": None, "usage": None}

    def _status(self, block: Block) -> str:
        is_cut = self._last.finish_reason == "length" and block is self._blocks[-1] and not block.call
        return "incomplete" if is_cut else "completed"

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": _id_of(block), "status": status}
        if block.call:
            return item | {"call_id": block.call_id} | self._toolbox.item_for(block.call)
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}

    def _within(self, block: Block, kind: str, **fields: object) -> Json:
        place: Json = {"item_id": _id_of(block), "output_index": block.index}
        return self._event(kind, **place, **({} if block.call else {"content_index": 0}), **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _id_of(block: Block) -> str:
    return f"{_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": list(block.notes)}


def _no_logprobs(block: Block) -> Json:
    return {"logprobs": []} if block.kind == "text" else {}
