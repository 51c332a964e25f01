"""From a request of OpenAI's Responses API to a chat."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Literal

from pydantic import ConfigDict, Field

from ....storage.files import decode
from ....storage.json_files import Json
from ..errors import ApiError, unsupported
from ..schemas import Chat, Fields, List, parse
from .transcript import Transcript

_TEXTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")


class Part(Fields):
    type: str
    text: str = ""
    refusal: str = ""
    filename: str = ""
    file_data: str = ""


class Item(Fields):
    """Of any type. Those that are supported have no other fields that bear on a reply."""

    type: str = ""
    id: str = ""
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | List[Part] = ""
    summary: List[Part] = []
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: str | List[Part] | Json = ""

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")


class Tool(Fields):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: Literal[False] = False


class ToolChoice(Fields):
    type: str
    name: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: List[Tool] = []


class Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    definition: Json = Field({}, alias="schema")
    strict: bool = False


class Text(Fields):
    format: Format = Format(type="text", schema={})
    verbosity: Literal["medium"] = "medium"


class Reasoning(Fields):
    model_config = ConfigDict(extra="forbid")
    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: Literal["auto"] = "auto"
    mode: Literal["standard"] = "standard"


class Responses(Fields):
    model: str = ""
    input: str | List[Item] = Field([], max_length=2**28)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    tools: List[Tool] = Field([], max_length=1024)
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: List[Literal["reasoning.encrypted_content"]] = []  # Reasoning is sent as it is, and can be sent back so.
    truncation: Literal["disabled", "auto"] = "disabled"
    metadata: dict[str, str] = {}
    chat_template_kwargs: Json = {}
    include_sources: bool = False

    @property
    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input


_AS_THEY_ARE = {
    "stream",
    "temperature",
    "top_p",
    "seed",
    "parallel_tool_calls",
    "chat_template_kwargs",
    "include_sources",
}


def translate(body: Responses, items: Sequence[Item]) -> tuple[Chat, Transcript]:
    """`items` are those of earlier responses, and then its own."""
    transcript = Transcript()
    if body.instructions:
        transcript.say("system", body.instructions, {"instructions": True})
    for number, item in enumerate(items):
        _add(transcript, item, {"item": number})
    shape = body.text.format
    fields = body.model_dump(include=_AS_THEY_ARE) | {
        "messages": transcript.messages,
        "max_tokens": body.max_output_tokens,
        "tools": list(map(_as_a_function, body.tools)),
        "tool_choice": _choice(body.tool_choice),
        "reasoning_effort": body.reasoning.effort,
        "response_format": {"type": shape.type, "json_schema": {"schema": shape.definition, "strict": shape.strict}},
    }
    if not transcript.messages:
        raise ApiError(400, "input is empty", "input")
    return parse(Chat, fields), transcript


def _add(transcript: Transcript, item: Item, where: Json) -> None:
    if item.kind == "message" and item.role:
        _say(transcript, "system" if item.role == "developer" else item.role, item.content, where)
    elif item.kind == "reasoning":
        parts = item.content if isinstance(item.content, list) and item.content else item.summary
        transcript.think("\n\n".join(part.text for part in parts))
    elif item.kind == "function_call":
        transcript.call(item.call_id, item.name, item.arguments)
    elif item.kind == "function_call_output" and not isinstance(item.output, dict):
        transcript.open_result(item.call_id)
        _say(transcript, "tool", item.output, where)
    else:
        raise unsupported(f"an item of the type {item.kind}{' with no role' * (item.kind == 'message')}", "input")


def _say(transcript: Transcript, role: str, content: str | Sequence[Part], where: Json) -> None:
    if isinstance(content, str):
        transcript.say(role, content, where)
        return
    for number, part in enumerate(content):
        if part.type == "input_file":
            transcript.say(role, part.filename)
            transcript.say(role, _text_of_a_file(part), where | {"part": number, "filename": part.filename})
        elif part.type in _TEXTS:
            transcript.say(role, part.text or part.refusal, where | {"part": number})
        else:
            raise unsupported(f"this server reads only text, so a part of the type {part.type}", "input")


def _text_of_a_file(part: Part) -> str:
    try:
        data = base64.b64decode(part.file_data.rpartition(",")[2], validate=True)
        if data and not data.startswith(b"%PDF-"):
            return decode(data)
    except ValueError:
        pass
    raise unsupported("an input_file whose file_data is not UTF-8 text in base64", "input")


def _as_a_function(tool: Tool) -> Json:
    if tool.type != "function":
        raise unsupported(f"a tool of the type {tool.type}", "tools")
    return {"type": "function", "function": tool.model_dump(exclude={"type", "defer_loading"}, exclude_none=True)}


def _choice(choice: str | ToolChoice) -> str | Json:
    if isinstance(choice, str):
        return choice
    if choice.type == "allowed_tools":
        allowed = {"mode": choice.mode, "tools": list(map(_as_a_function, choice.tools))}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return _as_a_function(Tool(type=choice.type, name=choice.name))
