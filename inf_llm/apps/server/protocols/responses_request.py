"""From a request of OpenAI's Responses API to a chat."""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from ....storage.files import decode
from ....storage.json_files import Json
from ..errors import ApiError, unsupported
from ..history import latest_request, placeholder
from ..schemas import Chat, Fields, List, parse, validated
from .responses_tools import ARGUMENTS_IN, Tool, Toolbox, shown_name
from .transcript import Transcript

_TEXTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")
# These steered the server that made the history, and have nothing for a model to read.
_DIRECTIVES = ("compaction_trigger", "configuration_update", "reasoning_deadline")
_LOGPROBS = "message.output_text.logprobs"


class Part(Fields):
    """What a shell gave has no type."""

    type: str = ""
    text: str = ""
    refusal: str = ""
    filename: str = ""
    file_data: str = ""
    stdout: str = ""
    stderr: str = ""
    outcome: Json = {}


class Item(Fields):
    """Of any type. Those that are read have no other fields that bear on a reply."""

    type: str = ""
    id: str = ""
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | List[Part] = ""
    summary: List[Part] = []
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    status: str = ""
    arguments: object = ""
    input: object = ""
    action: object = {}
    operation: object = {}
    output: str | List[Part] | Json = ""
    tools: List[Json] | Json = []
    current_time: str = ""

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")

    @property
    def speaker(self) -> str | None:
        return "assistant" if self.kind == "reasoning" or self.kind.endswith("_call") else self.role


class ToolChoice(Tool):
    mode: Literal["auto", "required"] = "auto"


class Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    definition: Json = Field({}, alias="schema")
    strict: bool = False


class Text(Fields):
    format: Format = Format(type="text", schema={})


class Reasoning(Fields):
    effort: str | None = None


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
    include: List[str] = []  # Reasoning is sent as it is, and no hosted tool gives results to include.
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


class Translation:
    """`items` are those of earlier responses, and then the body's own."""

    def __init__(self, body: Responses, items: Sequence[Item]) -> None:
        self.transcript = Transcript()
        self.toolbox = Toolbox(body.tools)
        self._body = body
        self._items = items
        self._latest = latest_request([item.speaker for item in items])

    def chat(self) -> Chat:
        body = self._body
        if _LOGPROBS in body.include:
            raise unsupported(f"including {_LOGPROBS}", "include")
        if self._items and self._items[-1].kind == "compaction_trigger":
            raise unsupported("a compaction_trigger, which this server never needs,", "input")
        if body.instructions:
            self.transcript.say("system", body.instructions, {"instructions": True})
        for number, item in enumerate(self._items):
            self._add(item, {"item": number})
        if not self.transcript.messages:
            raise ApiError(400, "input is empty", "input")
        shape = body.text.format
        schema = {"schema": shape.definition, "strict": shape.strict}
        fields = {
            "messages": self.transcript.messages,
            "max_tokens": body.max_output_tokens,
            "tools": self.toolbox.functions,
            "tool_choice": self._choice(body.tool_choice),
            "reasoning_effort": body.reasoning.effort,
            "response_format": {"type": shape.type, "json_schema": schema},
        }
        return parse(Chat, body.model_dump(include=_AS_THEY_ARE) | fields)

    def _add(self, item: Item, where: Json) -> None:
        kind = item.kind
        if kind == "message":
            self._add_message(item, where)
        elif kind == "reasoning":
            parts = item.content if isinstance(item.content, list) and item.content else item.summary
            self.transcript.think("\n\n".join(part.text for part in parts))
        elif kind in ARGUMENTS_IN:
            self._add_call(item)
        elif kind.removesuffix("_output") in ARGUMENTS_IN or kind == "tool_search_output":
            self._add_result(item, where)
        elif kind == "additional_tools":
            self._offer(item)
        elif kind == "current_time_reminder":
            self.transcript.say("system", f"The time is {item.current_time}.")
        elif kind not in _DIRECTIVES:
            self.transcript.say(item.speaker or "user", placeholder(kind, False, "input"))

    def _add_message(self, item: Item, where: Json) -> None:
        if not item.role:
            raise ApiError(400, "a message needs a role", "input")
        self._say("system" if item.role == "developer" else item.role, item.content, where)

    def _add_call(self, item: Item) -> None:
        given = getattr(item, ARGUMENTS_IN[item.kind])
        is_as_it_was_written = isinstance(given, dict) or item.kind == "function_call"
        name = shown_name(item.name or item.kind.removesuffix("_call"), item.namespace)
        self.transcript.call(item.call_id, name, given if is_as_it_was_written else {"input": given})

    def _add_result(self, item: Item, where: Json) -> None:
        self.transcript.open_result(item.call_id or item.id)
        if item.kind == "tool_search_output":
            self.transcript.say("tool", f"These tools can now be called: {', '.join(self._offer(item)) or 'none'}.")
        elif isinstance(item.output, dict):
            self.transcript.say("tool", json.dumps(item.output, ensure_ascii=False))
        else:
            self.transcript.say("tool", "Error:" if item.status == "failed" else "")
            self._say("tool", item.output, where)

    def _offer(self, item: Item) -> list[str]:
        return self.toolbox.add([validated(Tool, tool) for tool in item.tools])

    def _say(self, role: str, content: str | Sequence[Part], where: Json) -> None:
        if isinstance(content, str):
            self.transcript.say(role, content, where)
            return
        for number, part in enumerate(content):
            if part.type in _TEXTS:
                self.transcript.say(role, part.text or part.refusal, where | {"part": number})
            elif part.outcome:
                self.transcript.say(role, f"{part.stdout}{part.stderr}\n{json.dumps(part.outcome)}")
            elif text := _text_of_a_file(part):
                self.transcript.say(role, part.filename)
                self.transcript.say(role, text, where | {"part": number, "filename": part.filename})
            else:
                self.transcript.say(role, placeholder(part.type, where["item"] == self._latest, "input"))

    def _choice(self, choice: str | ToolChoice) -> str | Json:
        if isinstance(choice, str):
            return choice
        is_one = choice.type not in ("allowed_tools", "namespace")
        tools = self.toolbox.chosen(choice.tools if choice.type == "allowed_tools" else [choice])
        return tools[0] if is_one else {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}


def _text_of_a_file(part: Part) -> str:
    """Empty unless it is UTF-8 text in base64."""
    try:
        data = base64.b64decode(part.file_data.rpartition(",")[2], validate=True)
        return "" if data.startswith(b"%PDF-") else decode(data)
    except ValueError:
        return ""
