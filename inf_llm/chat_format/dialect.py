"""How one chat template writes calls and reasoning, learnt by rendering some through it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from ..hf.text.chat_template import Arguments, render_chat
from ..hf.text.tokens import marker_tokens, once_per_template
from .call_parser import Tool, function_of, parse_calls
from .messages import Message
from .reply_formats import CALL_FORMATS, REASONING_FORMATS, CallFormat, ReasoningFormat, ToolCall

_CALL = ToolCall("inf_llm_tool", {"city": "Oslo", "days": 3})
_PROPERTIES = {"city": {"type": "string", "description": "."}, "days": {"type": "integer", "description": "."}}
_FUNCTION = {"name": _CALL.name, "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["city"]}}
_TOOL = {"type": "function", "function": _FUNCTION | {"description": "."}}
_ASKED = "inf_llm_asked"
_THOUGHT = "inf_llm_thought"
_LATER_SYSTEM = [
    {"role": "assistant", "content": "."},
    {"role": "system", "content": _THOUGHT},
    {"role": "user", "content": "."},
]
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Dialect:
    """`calls` is None if their format is unknown. A template takes an earlier reply's reasoning as `reasoning_key`."""

    calls: CallFormat | None
    reasoning: ReasoningFormat | None
    renders_calls: bool
    reasoning_key: str
    takes_preamble: bool  # Both reasoning and text before a call.
    needs_descriptions: bool
    takes_later_system: bool  # A system message in the course of a chat is shown where it stands.

    def message(self, message: Message) -> Message:
        """In the shape that the template takes."""
        own = dict(message)
        calls = message.get("tool_calls")
        if reasoning := own.pop("reasoning_content", None):
            if calls and own["content"] and not self.takes_preamble:
                reasoning = f"{reasoning}\n\n{own['content']}"
                own["content"] = ""
            own[self.reasoning_key] = reasoning
        if calls and self.calls and not self.renders_calls:
            written = self.calls.write([ToolCall(**call["function"]) for call in own.pop("tool_calls")])
            own["content"] = "\n".join(filter(None, (own["content"], written)))
        return own

    def tools(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        if not self.needs_descriptions:
            return tools
        return [{"type": "function", "function": {"description": "", **function_of(tool)}} for tool in tools]


@once_per_template
def dialect_of(tokenizer: PreTrainedTokenizerBase) -> Dialect:
    def rendered(*replies: Message, arguments: Arguments | None = None) -> str:
        messages = [{"role": "user", "content": _ASKED}, *replies]
        try:
            return render_chat(tokenizer, messages, not replies, {"tools": [_TOOL], **(arguments or {})})
        except ValueError:
            return ""

    def calling(**fields: object) -> Message:
        function = {"name": _CALL.name, "arguments": dict(_CALL.arguments)}
        call = {"type": "function", "id": "call00001", "function": function}
        return {"role": "assistant", "content": "", "tool_calls": [call], **fields}

    prompt = rendered()
    with_call = rendered(calling())
    renders_calls = with_call.count(_CALL.name) > prompt.count(_CALL.name)
    if renders_calls:
        calls = _format_in(with_call.partition(_ASKED)[2], tokenizer)
    else:
        calls = _format_hinted_at(prompt, tokenizer)
    key = next((key for key in _REASONING_KEYS if _THOUGHT in rendered(calling(**{key: _THOUGHT}))), _REASONING_KEYS[0])
    thinking = [
        rendered(calling(**{key: _THOUGHT})),
        *(rendered(arguments={"enable_thinking": x}) for x in (True, False)),
    ]
    known = "".join([*thinking, *tokenizer.get_added_vocab()])
    return Dialect(
        calls=calls,
        reasoning=next((each for each in REASONING_FORMATS if each.open in known or _is_spelled(each, known)), None),
        renders_calls=renders_calls,
        reasoning_key=key,
        takes_preamble=not with_call or bool(rendered(calling(content=".", **{key: _THOUGHT}))),
        needs_descriptions=bool(prompt) and not rendered(arguments={"tools": [_TOOL | {"function": _FUNCTION}]}),
        takes_later_system=_THOUGHT in rendered(*_LATER_SYSTEM).partition(_ASKED)[2],
    )


def _is_spelled(reasoning: ReasoningFormat, known: str) -> bool:
    """Whether the markers that start its opening and close it are there, though the words between them are not."""
    return reasoning.open.partition(">")[0] + ">" in known and reasoning.close in known


def _format_in(text: str, tokenizer: PreTrainedTokenizerBase) -> CallFormat | None:
    """The format that reads our call back from `text`, wherever the template's header ends and its footer starts."""
    stops = [len(text), *sorted({text.rfind(marker) for marker in marker_tokens(tokenizer)} - {-1}, reverse=True)]
    starts = [0, text.rfind('{"name"')]  # Only a reply's start can be a call with no marker.
    for each in CALL_FORMATS.values():
        pieces = (text[start:stop] for start in starts for stop in stops)
        if any(parse_calls(piece, each.field, [_TOOL]) == (_CALL,) for piece in pieces if each.mark in piece):
            is_bare = each.mark.startswith("{")
            return each if not is_bare or '"parameters"' in text else None
    return None


def _format_hinted_at(prompt: str, tokenizer: PreTrainedTokenizerBase) -> CallFormat | None:
    """For a template that leaves calls to a reply's text: the format that it shows, or has tokens for."""
    hermes = CALL_FORMATS["Hermes"]
    lfm2 = CALL_FORMATS["LFM2"]
    if hermes.mark in prompt and '"arguments"' in prompt:
        return hermes
    can_parse = parse_calls(lfm2.write([_CALL]), lfm2.field, [_TOOL])  # Older releases of transformers cannot.
    return lfm2 if lfm2.mark in tokenizer.get_added_vocab() and can_parse else None
