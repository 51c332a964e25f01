"""Parts a chat reply into reasoning, answer and tool calls, as it arrives."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_parsing import ResponseParser

from ..hf.tokens import special_tokens

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_PROMPT_TAIL = 64  # Tokens. A template may open the reasoning itself.

# For tokenizers that bring no response template.
_REASONING_OPENS = r"(?:<think>|\[THINK\]|<\|channel>thought|<\|channel\|>analysis<\|message\|>)"
_REASONING = {
    "open_pattern": rf"\A\s*{_REASONING_OPENS}",
    "close_pattern": r"\s*(?:</think>|\[/THINK\]|<channel\|>|<\|end\|>)",
}
_CHANNEL = r"(?:<\|start\|>assistant)?<\|channel\|>"
_NAMED = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
_CALLS: dict[str, dict[str, Any]] = {  # The first whose key is in the chat template.
    "<function=": _NAMED
    | {
        "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>[\w.-]+)>",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"(?s)<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
    },
    "to=functions": _NAMED
    | {"open_pattern": _CHANNEL + r"commentary to=functions\.(?P<name>[\w.-]+)[^{]*?<\|message\|>"},
    "[ARGS]": _NAMED
    | {
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
    },
    "[TOOL_CALLS]": {"open": "[TOOL_CALLS]"},
    "ipython": {"open_pattern": r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*"name")'},
    "": {"open_pattern": r"\s*<tool_call>", "close": "</tool_call>"},
}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any]


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


class ReplyParser:
    """Without `tools`, or if it is malformed, a call stays text. It must be fed the special tokens in `markers`."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int], tools: Sequence[Mapping[str, Any]]
    ) -> None:
        before = tokenizer.decode(list(prompt[-_PROMPT_TAIL:]))
        if (template := getattr(tokenizer, "response_template", None)) is None:
            opened = re.search(rf"{_REASONING_OPENS}\s*$", before)
            template, before = _usual_template(str(tokenizer.chat_template)), opened[0] if opened else ""
        fields = {name: field for name, field in template["fields"].items() if tools or name != "tool_calls"}
        patterns = repr(fields).replace("\\", "")
        self.markers = {token: text for text, token in special_tokens(tokenizer).items() if text in patterns}
        self._parser: ResponseParser | None = ResponseParser({**template, "fields": fields}, before, tools=list(tools))
        self._unparsed = ""
        self._trims = bool(self._parser.initial_events)  # White space after a marker is layout.

    def feed(self, text: str, is_last: bool = False) -> Parts:
        if self._parser is None:
            return Parts(text)
        self._unparsed += text
        try:
            parts = self._parts(self._parser.feed(text) + (self._parser.finalize()[1] if is_last else []))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            self._parser = None
            return Parts(self._unparsed)
        if parts != Parts():
            self._unparsed = ""
        return parts

    def _parts(self, events: Sequence[Mapping[str, Any]]) -> Parts:
        parts = Parts()
        for event in events:
            field, is_chunk = event["field"], event["type"] == "region_chunk"
            if not is_chunk:
                self._trims |= field != "content"
                if field == "tool_calls" and "value" in event:
                    calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                    parts.tool_calls += tuple(map(_tool_call, calls))
            elif text := event["text"].lstrip() if self._trims else event["text"]:
                self._trims = False
                parts.text += text * (field == "content")
                parts.reasoning += text * (field in _REASONING_FIELDS)
        return parts


def _usual_template(chat_template: str) -> dict[str, Any]:
    calls = next(field for mark, field in _CALLS.items() if mark in chat_template)
    fields = {
        "reasoning_content": _REASONING,
        "tool_calls": {"content": "json", "repeats": True} | calls,
        "content": {"close_pattern": _CHANNEL + r"(?:final|commentary)<\|message\|>"},
    }
    return {"start_anchor": "\ufdd0", "fields": fields}


def _tool_call(parsed: Mapping[str, Any]) -> ToolCall:
    call = parsed.get("function", parsed)
    name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    return ToolCall(name, arguments)
