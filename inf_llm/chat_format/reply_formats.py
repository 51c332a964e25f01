"""The ways in which models write reasoning and calls of tools: how to read each, and how to write it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Field = dict[str, Any]  # Of a response template, as transformers defines those.


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Mapping[str, object]


@dataclass(frozen=True)
class Keywords:
    """Arguments that are written one by one: `before` with its KEY, the value, and `after`.

    A string stands between `quotes`, with nothing escaped. If there are none it is JSON, as all other values are.
    """

    before: str
    after: str = ""
    between: str = ""
    quotes: tuple[str, str] | None = None


@dataclass(frozen=True)
class CallFormat:
    """A call is `before` with its NAME, the arguments, and `after`. Those are a JSON object, or else `keywords`.

    All calls of a reply stand within `around`, with `between` between them; None allows only one. They start with
    `mark`, which text may precede if the format `has_preamble`. `field` reads them.
    """

    mark: str
    field: Field
    before: str
    after: str = ""
    keywords: Keywords | None = None
    between: str | None = ""
    around: tuple[str, str] = ("", "")
    has_preamble: bool = True
    needs_close: bool = True  # Otherwise the end of the reply closes a call.

    def write(self, calls: Sequence[ToolCall]) -> str:
        each = (self.before.replace("NAME", call.name) + self._arguments(call.arguments) + self.after for call in calls)
        return self.around[0] + (self.between or "").join(each) + self.around[1]

    def _arguments(self, arguments: Mapping[str, object]) -> str:
        style = self.keywords
        if style is None:
            return json.dumps(arguments, ensure_ascii=False)
        written = []
        for key, value in arguments.items():
            text = json.dumps(value, ensure_ascii=False)
            if style.quotes and isinstance(value, str):
                text = value.join(style.quotes)
            written.append(style.before.replace("KEY", key) + text + style.after)
        return style.between.join(written)


_NAME = r"(?P<name>[\w.-]+)"
_NAMED: Field = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
_JSON_CALL = '{"name": "NAME", "arguments": '
_NEW_MESSAGE = r"(?:(?:<\|end\|>)?<\|start\|>assistant|\A)"  # In gpt-oss's format, a reply is several.

# The more particular of two that start alike comes first.
CALL_FORMATS = {
    "Qwen 3.5": CallFormat(
        mark="<tool_call>",
        field=_NAMED
        | {
            "open_pattern": rf"\s*<tool_call>\s*<function={_NAME}>",
            "close": "</tool_call>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"(?s)<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
        },
        before="<tool_call>\n<function=NAME>\n",
        after="</function>\n</tool_call>",
        keywords=Keywords("<parameter=KEY>\n", "\n</parameter>\n", quotes=("", "")),
        between="\n",
    ),
    "GLM": CallFormat(
        mark="<tool_call>",
        field=_NAMED
        | {
            "open_pattern": rf"\s*<tool_call>{_NAME}",
            "close": "</tool_call>",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"(?s)<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
            },
        },
        before="<tool_call>NAME",
        after="</tool_call>",
        keywords=Keywords("<arg_key>KEY</arg_key><arg_value>", "</arg_value>", quotes=("", "")),
    ),
    "Hermes": CallFormat(
        mark="<tool_call>",
        field={"open_pattern": r"\s*<tool_call>", "close": "</tool_call>", "content": "json"},
        before="<tool_call>\n" + _JSON_CALL,
        after="}\n</tool_call>",
        between="\n",
    ),
    "Gemma 4": CallFormat(
        mark="<|tool_call>",
        field=_NAMED
        | {
            "open_pattern": rf"\s*<\|tool_call>call:{_NAME}",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        },
        before="<|tool_call>call:NAME{",
        after="}<tool_call|>",
        keywords=Keywords("KEY:", between=",", quotes=('<|"|>', '<|"|>')),
    ),
    "LFM2": CallFormat(
        mark="<|tool_call_start|>",
        field={
            "open_pattern": r"\s*<\|tool_call_start\|>",
            "close": "<|tool_call_end|>",
            "content": "python-call-list",
        },
        before="NAME(",
        after=")",
        keywords=Keywords("KEY=", between=", "),
        between=", ",
        around=("<|tool_call_start|>[", "]<|tool_call_end|>"),
    ),
    "gpt-oss": CallFormat(
        mark="<|channel|>",
        field=_NAMED
        | {
            "open_pattern": rf"{_NEW_MESSAGE}(?:<\|channel\|>\w+)? to=functions\.{_NAME}[^{{]*?<\|message\|>",
            "close": ["<|call|>", "<|end|>"],
            "content": "json",
        },
        before="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
        between=None,
        has_preamble=False,
        needs_close=False,
    ),
    "Mistral": CallFormat(
        mark="[TOOL_CALLS]",
        field=_NAMED
        | {
            "open_pattern": rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
        },
        before="[TOOL_CALLS]NAME[ARGS]",
        needs_close=False,
    ),
    "Mistral, before 2025": CallFormat(
        mark="[TOOL_CALLS]",
        field={"open": "[TOOL_CALLS]", "content": "json"},
        before=_JSON_CALL,
        after="}",
        between=", ",
        around=("[TOOL_CALLS][", "]"),
        needs_close=False,
    ),
    "Llama 3": CallFormat(
        mark='{"name"',
        field={"open_pattern": r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*"name")', "content": "json"},
        before='{"name": "NAME", "parameters": ',
        after="}",
        between=None,
        has_preamble=False,
        needs_close=False,
    ),
}


@dataclass(frozen=True)
class ReasoningFormat:
    """What opens and closes it. A call or an answer follows `then`, and an answer starts with `answer`."""

    open: str
    close: str
    then: str = ""
    answer: str = ""


REASONING_FORMATS = (
    ReasoningFormat("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>"),
    ReasoningFormat("<|channel>thought", "<channel|>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<think>", "</think>"),
)
REASONING_OPENS = r"(?:<think>|\[THINK\]|<\|channel>thought)"
REASONING_CLOSES = r"(?:</think>|\[/THINK\]|<channel\|>|<\|end\|>)"


def usual_fields(calls: CallFormat | None) -> dict[str, Field]:
    """For a tokenizer that brings no response template. A call ends the reasoning, even if nothing closed that."""
    before_a_call = rf"|\s*(?={re.escape(calls.mark)})" if calls and calls.has_preamble else ""
    header = rf"{_NEW_MESSAGE}<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+| json)?<\|message\|>"
    return {
        "reasoning_content": {
            "open_pattern": rf"\A\s*{REASONING_OPENS}|{_NEW_MESSAGE}<\|channel\|>analysis<\|message\|>",
            "close_pattern": rf"\s*{REASONING_CLOSES}{before_a_call}",
        },
        **({"tool_calls": calls.field} if calls else {}),
        "content": {"close_pattern": rf"{header}|\A\s*</think>"},  # GLM closes what it never opened.
    }
