"""From a request of Anthropic's Messages API to a chat."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from pydantic import ConfigDict, Field

from ....storage.json_files import Json
from ..errors import ApiError, unsupported
from ..schemas import Chat, Fields, List, parse
from .transcript import Transcript


class Source(Fields):
    type: str
    data: str = ""
    content: str | List[Json] = ""


class Switch(Fields):
    enabled: bool = False


class Content(Fields):
    """A block of any type. Those that are supported have no other fields that bear on a reply."""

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


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | List[Content]


class Tool(Fields):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    input_examples: List[Json] = []
    strict: bool | None = None
    defer_loading: Literal[False] = False


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)
    display: Literal["summarized", "omitted"] = "summarized"


class Format(Fields):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Fields):
    model_config = ConfigDict(extra="forbid")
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


@dataclass
class Translation:
    """`can_think` is whether the chat template has a switch for that."""

    body: Counted
    can_think: bool
    transcript: Transcript = field(default_factory=Transcript)
    documents: int = 0
    has_citations: bool = False

    def chat(self) -> Chat:
        body = self.body
        self._add("system", body.system, {"system": True})
        for number, turn in enumerate(body.messages):
            self._add(turn.role, turn.content, {"message": number})
        fields = body.model_dump(include=_AS_THEY_ARE) | self._tools() | self._thinking()
        if body.output_config.format:
            schema = {"schema": body.output_config.format.definition, "strict": True}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        if isinstance(body, Messages):
            fields |= {"stop": body.stop_sequences, "include_sources": body.include_sources or self.has_citations}
        last = self.transcript.messages[-1] if self.transcript.messages else {}
        is_begun = last.get("role") == "assistant" and bool(last["content"])
        return parse(Chat, fields | {"messages": self.transcript.messages, "continue_final_message": is_begun})

    def _add(self, role: str, content: str | list[Content] | Json, where: Json) -> None:
        if isinstance(content, dict):
            raise ApiError(400, "content must be a string or a list of blocks", "messages")
        if isinstance(content, str):
            if content or "system" not in where:
                self.transcript.say(role, content, where)
            return
        for number, block in enumerate(content):
            self._add_block(role, block, where | {"part" if "block" in where else "block": number})

    def _add_block(self, role: str, block: Content, where: Json) -> None:
        transcript = self.transcript
        if block.type == "text":
            transcript.say(role, block.text, where)
        elif block.type == "document":
            self._add_document(role, block, where)
        elif block.type in ("thinking", "redacted_thinking") and role == "assistant":
            transcript.think(block.thinking)
        elif block.type == "tool_use" and role == "assistant":
            transcript.call(block.id, block.name, block.input)
        elif block.type == "tool_result" and role == "user":
            transcript.open_result(block.tool_use_id)
            transcript.say("tool", "Error:" if block.is_error else "")
            self._add("tool", block.content, where)
        else:
            raise unsupported(
                f"this server reads only text and tools, so a {role}'s block of the type {block.type}", "messages"
            )

    def _add_document(self, role: str, block: Content, where: Json) -> None:
        if isinstance(block.source, str) or block.source.type != "text":
            raise unsupported("a document whose source is not of the type text", "messages")
        self.transcript.say(role, "\n".join(filter(None, (block.title, block.context))))
        if isinstance(block.citations, Switch) and block.citations.enabled:
            where = where | {"document_index": self.documents, "document_title": block.title or None}
            self.has_citations = True
        self.transcript.say(role, block.source.data, where)
        self.documents += 1

    def _tools(self) -> Json:
        choice = self.body.tool_choice
        named = {"type": "function", "function": {"name": choice.name}}
        return {
            "tools": list(map(_as_a_function, self.body.tools)),
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }

    def _thinking(self) -> Json:
        """It is off unless it is asked for. Effort is a level of thinking here, and its usual one changes nothing."""
        thinking = self.body.thinking
        effort = self.body.output_config.effort
        thinks = thinking.type == "enabled" or (thinking.type == "adaptive" and self.can_think)
        if effort not in (None, "high") and not thinks:
            raise unsupported("output_config.effort without thinking", "output_config")
        if not thinks:
            is_chosen = "enable_thinking" in self.body.chat_template_kwargs
            return {"enable_thinking": False} if self.can_think and not is_chosen else {}
        switch = {"reasoning_effort": effort} if effort else {"enable_thinking": True}
        return switch | {"thinking_token_budget": thinking.budget_tokens}


def _as_a_function(tool: Tool) -> Json:
    if tool.type != "custom":
        raise unsupported(f"a tool of the type {tool.type}", "tools")
    if tool.input_schema is None or not tool.name:
        raise ApiError(400, "a tool needs a name and an input_schema", "tools")
    parameters = tool.input_schema | ({"examples": tool.input_examples} if tool.input_examples else {})
    function = {"name": tool.name, **tool.model_dump(include={"description", "strict"}, exclude_none=True)}
    return {"type": "function", "function": function | {"parameters": parameters}}
