"""From a request of Anthropic's Messages API to a chat."""

from __future__ import annotations

import json
import re
from typing import Literal

from pydantic import Field

from ....storage.json_files import Json
from ..client_tools import BUILT_IN
from ..errors import ApiError, unsupported
from ..history import latest_request, placeholder
from ..schemas import Chat, Fields, List, parse, validated
from .transcript import Transcript


class Source(Fields):
    type: str
    data: str = ""
    content: str | List[Content] = ""


class Switch(Fields):
    enabled: bool = False


class Content(Fields):
    """A block of any type. Those that are read have no other fields that bear on a reply."""

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: str | List[Content] | Json = ""
    is_error: bool = False
    source: Source | str = ""
    title: str = ""
    context: str = ""
    citations: Switch | List[Json] = []
    tool_name: str = ""
    tool: Json = {}
    tool_changes: List[Content] = []


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | List[Content] = ""
    clear_at: str = "never"


class Tool(Fields):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    input_examples: List[Json] = []
    strict: bool | None = None

    @property
    def family(self) -> str:
        """Its type without the date of its version."""
        return re.sub(r"_\d{8}$", "", self.type)

    @property
    def is_the_clients(self) -> bool:
        return self.type == "custom" or self.family in BUILT_IN


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str = "summarized"


class Format(Fields):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = None
    format: Format | None = None


class Counted(Fields):
    model: str = ""
    messages: List[Turn] = Field(min_length=1, max_length=10_000)
    system: str | List[Content] = ""
    tools: List[Tool] = Field([], max_length=1024)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: Json = {}


class Messages(Counted):
    max_tokens: int = Field(ge=0)
    stop_sequences: List[str] = []
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    include_sources: bool = False


_AS_THEY_ARE = {"max_tokens", "stream", "temperature", "top_p", "top_k", "seed", "chat_template_kwargs"}


class Translation:
    """`can_think` is whether the chat template has a switch for that."""

    def __init__(self, body: Counted, can_think: bool) -> None:
        self.transcript = Transcript()
        self._body = body
        self._can_think = can_think
        self._latest = latest_request([turn.role for turn in body.messages])
        self._documents = 0
        self._has_citations = False
        for tool in body.tools:  # The model is shown all tools at once, so none has to be searched for.
            if not (tool.is_the_clients or tool.family.startswith("tool_search_tool")):
                raise unsupported(f"a tool of the type {tool.type}", "tools")
        self._tools = {tool.name: tool for tool in body.tools if tool.is_the_clients}
        self._withdrawn: set[str] = set()

    def chat(self) -> Chat:
        body = self._body
        self._add("system", body.system, {"system": True})
        last_of_the_users = max((number for number, turn in enumerate(body.messages) if turn.role == "user"), default=0)
        for number, turn in enumerate(body.messages):
            if turn.clear_at == "never" or number > last_of_the_users:
                self._add(turn.role, turn.content, {"message": number})
        fields = body.model_dump(include=_AS_THEY_ARE) | self._tool_fields() | self._thinking()
        if body.output_config.format:
            schema = {"schema": body.output_config.format.definition, "strict": True}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        if isinstance(body, Messages):
            fields |= {"stop": body.stop_sequences, "include_sources": body.include_sources or self._has_citations}
        last = self.transcript.messages[-1] if self.transcript.messages else {}
        is_begun = last.get("role") == "assistant" and bool(last["content"])
        return parse(Chat, fields | {"messages": self.transcript.messages, "continue_final_message": is_begun})

    def _add(self, role: str, content: str | list[Content] | Json, where: Json) -> None:
        if isinstance(content, dict):
            self.transcript.say(role, json.dumps(content, ensure_ascii=False))
        elif isinstance(content, list):
            for number, block in enumerate(content):
                self._add_block(role, block, where | {"part" if "block" in where else "block": number})
        elif content or role != "system":
            self.transcript.say(role, content, where)

    def _add_block(self, role: str, block: Content, where: Json) -> None:
        transcript = self.transcript
        match block.type, role:
            case "text", _:
                transcript.say(role, block.text, where)
            case "document", _ if isinstance(block.source, Source) and block.source.type in ("text", "content"):
                self._add_document(role, block, block.source, where)
            case "search_result" | "mcp_tool_result", _:
                transcript.say(role, block.title)
                self._add(role, block.content, where)
            case "thinking" | "redacted_thinking", "assistant":
                transcript.think(block.thinking)
            case "compaction", _:
                self._add_summary(block, where)
            case _:
                self._add_about_tools(role, block, where)

    def _add_about_tools(self, role: str, block: Content, where: Json) -> None:
        transcript = self.transcript
        match block.type, role:
            case "tool_use", "assistant":
                transcript.call(block.id, block.name, block.input)
            case "tool_result", "user":
                transcript.open_result(block.tool_use_id)
                transcript.say("tool", "Error:" if block.is_error else "")
                self._add("tool", block.content, where)
            case "tool_reference", _:
                transcript.say(role, f"The tool {block.tool_name} can now be called.")
            case "tool_addition" | "tool_removal", _:
                self._change_tools(block)
            case _:
                is_asked_about = role == "user" and where.get("message") == self._latest
                transcript.say(role, placeholder(block.type, is_asked_about, "messages"))

    def _add_document(self, role: str, block: Content, source: Source, where: Json) -> None:
        self.transcript.say(role, "\n".join(filter(None, (block.title, block.context))))
        if isinstance(block.citations, Switch) and block.citations.enabled and source.type == "text":
            where = where | {"document_index": self._documents, "document_title": block.title or None}
            self._has_citations = True
        self._add(role, source.data or source.content, where)
        self._documents += 1

    def _add_summary(self, block: Content, where: Json) -> None:
        """It may open the history, which most templates allow only to the user."""
        for change in block.tool_changes:
            self._change_tools(change)
        if block.content:
            self.transcript.say("user", "This is a summary of the conversation so far:")
            self._add("user", block.content, where)

    def _change_tools(self, block: Content) -> None:
        name = str(block.tool.get("name"))
        if "definition" in block.tool and (tool := validated(Tool, block.tool["definition"])).is_the_clients:
            name = tool.name
            self._tools[name] = tool
        if block.type == "tool_removal":
            self._withdrawn.add(name)
        else:
            self._withdrawn.discard(name)

    def _tool_fields(self) -> Json:
        choice = self._body.tool_choice
        named = {"type": "function", "function": {"name": choice.name}}
        return {
            "tools": [_as_a_function(tool) for name, tool in self._tools.items() if name not in self._withdrawn],
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }

    def _thinking(self) -> Json:
        """It is off unless it is asked for. Effort is a level of thinking here."""
        thinking = self._body.thinking
        if thinking.type == "disabled":
            is_chosen = "enable_thinking" in self._body.chat_template_kwargs
            return {"enable_thinking": False} if self._can_think and not is_chosen else {}
        effort = self._body.output_config.effort
        return {"enable_thinking": True, "reasoning_effort": effort, "thinking_token_budget": thinking.budget_tokens}


def _as_a_function(tool: Tool) -> Json:
    if tool.type != "custom":
        return {"type": "function", "function": {"name": tool.name} | BUILT_IN[tool.family]}
    if tool.input_schema is None or not tool.name:
        raise ApiError(400, "a tool needs a name and an input_schema", "tools")
    parameters = tool.input_schema | ({"examples": tool.input_examples} if tool.input_examples else {})
    function = {"name": tool.name, **tool.model_dump(include={"description", "strict"}, exclude_none=True)}
    return {"type": "function", "function": function | {"parameters": parameters}}
