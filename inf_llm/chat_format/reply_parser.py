"""Parts a chat reply into reasoning, answer and tool calls, as it arrives."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import regex
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_parsing import ResponseParser

from ..hf.text.tokens import decode, special_tokens
from ..storage.json_files import Json
from .call_parser import NO_ANCHOR, Tool, parse_calls
from .dialect import dialect_of
from .reply_formats import REASONING_OPENS, Field, ToolCall, usual_fields

Event = Json

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
PROMPT_TAIL = 64  # Tokens. A template may open the reasoning itself.


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    def __add__(self, later: Parts) -> Parts:
        return Parts(self.text + later.text, self.reasoning + later.reasoning, self.tool_calls + later.tool_calls)


def require_call_format(tokenizer: PreTrainedTokenizerBase) -> None:
    template = getattr(tokenizer, "response_template", None)
    if not (dialect_of(tokenizer).calls if template is None else "tool_calls" in template["fields"]):
        raise ValueError(
            "this model's format for calls of tools is not known; set tokenizer.response_template to describe it"
        )


class ReplyParser:
    """A call stays text if it is malformed, or not of one of the `tools`. Feed it the special tokens in `markers` too.

    transformers' parser finds where each call lies, and then reads it alone, so that a bad one spoils nothing else.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int], tools: Sequence[Tool]) -> None:
        if tools:
            require_call_format(tokenizer)
        before = decode(tokenizer, prompt[-PROMPT_TAIL:])
        calls = dialect_of(tokenizer).calls if tools else None
        if (template := getattr(tokenizer, "response_template", None)) is None:
            opened = re.search(rf"{REASONING_OPENS}\s*$", before)
            template = {"start_anchor": NO_ANCHOR, "fields": usual_fields(calls)}
            before = opened[0] if opened else ""
        fields = {name: field for name, field in template["fields"].items() if tools or name != "tool_calls"}
        patterns = repr(fields).replace("\\", "") + (calls.before if calls else "")
        self.markers = {token: text for text, token in special_tokens(tokenizer).items() if text in patterns}
        self._tools = tools
        self._call_field = fields.get("tool_calls", {})
        self._needs_close = bool(calls and calls.needs_close)
        if self._call_field:
            fields["tool_calls"] = _as_text(self._call_field)
        self._parser: ResponseParser | None = ResponseParser({**template, "fields": fields}, before)
        self._unread = ""  # From the end of the last call on.
        self._trims = bool(self._parser.initial_events)  # White space after a marker is layout.

    def feed(self, text: str) -> Parts:
        self._unread += text if self._call_field else ""
        try:
            return self._parts(self._parser.feed(text)) if self._parser else Parts(text)
        except ValueError:  # A field of the tokenizer's own template is malformed.
            self._parser = None
            return Parts(text)

    def finish(self, is_cut: bool) -> Parts:
        """Gives what was held back. If the reply `is_cut`, that may be half of a call or a marker, and is dropped."""
        try:
            events = self._parser.finalize()[1] if self._parser else []
        except ValueError:
            return Parts()
        if is_cut:
            events = [event for event in events if event["field"] != "tool_calls" or self._is_closed(event)]
            held = "".join(event.get("text", "") for event in events if event["field"] != "tool_calls")
            if len(held.strip()) > (0 if self._tools else 1):
                events = [event for event in events if event["type"] != "region_chunk"]
        return self._parts(events)

    def _parts(self, events: Sequence[Event]) -> Parts:
        parts = Parts()
        for event in events:
            field = event["field"]
            if event["type"] != "region_chunk":
                self._trims |= field != "content" or event["type"] == "region_close"
                if field == "tool_calls" and "value" in event:
                    self._add_calls(parts, event)
            elif text := event["text"].lstrip() if self._trims else event["text"]:
                self._trims = False
                if field == "content":
                    parts.text += text
                elif field in _REASONING_FIELDS:
                    parts.reasoning += text
        return parts

    def _add_calls(self, parts: Parts, event: Event) -> None:
        is_whole = self._is_closed(event) or not self._needs_close
        text = event["value"]["opening"] + event["value"]["body"]
        closing = self._closing(event) or ""
        self._unread = self._unread.partition(text)[2]
        if is_whole and (calls := parse_calls(text + closing, self._call_field, self._tools)):
            parts.tool_calls += calls
        else:
            parts.text += text + closing
            self._trims = False

    def _is_closed(self, event: Event) -> bool:
        return "value" in event and self._closing(event) is not None

    def _closing(self, event: Event) -> str | None:
        after = self._unread.partition(event["value"]["opening"] + event["value"]["body"])[2]
        pattern = _pattern(self._call_field, "close")
        found = regex.match(pattern, after, regex.DOTALL) if pattern else None
        return found[0] if found else None


def _as_text(field: Field) -> Field:
    """The same region, left unread."""
    return {
        "open_pattern": f"(?P<opening>{_pattern(field, 'open')})",
        **{key: field[key] for key in ("close", "close_pattern") if key in field},
        "content_args": {"strip": False},
        "transform": {"opening": "{opening}", "body": "{content}"},
        "repeats": True,
    }


def _pattern(field: Field, edge: str) -> str:
    literals = field.get(edge, [])
    literals = [literals] if isinstance(literals, str) else literals
    return str(field.get(f"{edge}_pattern") or "|".join(map(re.escape, literals)))
