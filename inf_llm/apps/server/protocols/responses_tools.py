"""The tools of OpenAI's Responses API: from each kind to a function, and from a function's call back to that kind."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pydantic import ConfigDict, Field

from ....chat_format.reply_formats import ToolCall
from ....storage.json_files import Json
from ..client_tools import BUILT_IN, free_text_of, taking_free_text
from ..errors import unsupported
from ..schemas import Fields, List

# The items by which a model calls a client's tool. Each has its arguments in this field.
ARGUMENTS_IN = {
    "function_call": "arguments",
    "custom_tool_call": "input",
    "local_shell_call": "action",
    "shell_call": "action",
    "apply_patch_call": "operation",
    "tool_search_call": "arguments",
}


class Tool(Fields):
    model_config = ConfigDict(extra="allow")  # A response repeats them.
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    tools: List[Tool] = Field([], max_length=1024)
    execution: str = "server"
    environment: Json | str = Field({"type": "local"})

    @property
    def is_the_clients(self) -> bool:
        if self.type == "tool_search":
            return self.execution == "client"
        if self.type == "shell":
            return isinstance(self.environment, dict) and self.environment.get("type") == "local"
        return self.type in ("function", "custom", "local_shell", "apply_patch")


class _Offered(NamedTuple):
    tool: Tool
    namespace: str


def shown_name(name: str, namespace: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Toolbox:
    """The model is shown all tools at once, so none has to be searched for."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self._offered: dict[str, _Offered] = {}
        for offered in _flattened(tools):
            if not offered.tool.is_the_clients and offered.tool.type != "tool_search":
                raise unsupported(f"a tool of the type {offered.tool.type}", "tools")
        self.add(tools)

    def add(self, tools: Iterable[Tool]) -> list[str]:
        """Those that the client runs. Returns their names."""
        added = {
            shown_name(tool.name or tool.type, namespace): _Offered(tool, namespace)
            for tool, namespace in _flattened(tools)
            if tool.is_the_clients
        }
        self._offered |= added
        return list(added)

    @property
    def functions(self) -> list[Json]:
        return [
            {"type": "function", "function": {"name": name} | _described(offered.tool)}
            for name, offered in self._offered.items()
        ]

    def chosen(self, tools: Iterable[Tool]) -> list[Json]:
        """As a chat's `tool_choice` names them."""
        names = (self._name_of(*offered) for offered in _flattened(tools))
        return [{"type": "function", "function": {"name": name}} for name in names]

    def item_for(self, call: ToolCall) -> Json:
        tool, namespace = self._offered[call.name]
        named = {"name": tool.name} | ({"namespace": namespace} if namespace else {})
        arguments = dict(call.arguments)
        match tool.type:
            case "function":
                return named | {"type": "function_call", "arguments": json.dumps(arguments, ensure_ascii=False)}
            case "custom":
                return named | {"type": "custom_tool_call", "input": free_text_of(arguments)}
            case "local_shell":
                return {"type": "local_shell_call", "action": {"env": {}, **arguments, "type": "exec"}}
            case "tool_search":
                return {"type": "tool_search_call", "execution": "client", "arguments": arguments}
            case kind:
                return {"type": f"{kind}_call", ARGUMENTS_IN[f"{kind}_call"]: arguments}

    def _name_of(self, tool: Tool, namespace: str) -> str:
        """A choice may leave out the namespace."""
        name = shown_name(tool.name or tool.type, namespace)
        within_one = (shown for shown, offered in self._offered.items() if offered.tool.name == name)
        return name if name in self._offered else next(within_one, name)


def _flattened(tools: Iterable[Tool], namespace: str = "") -> Iterator[_Offered]:
    for tool in tools:
        if tool.type == "namespace":
            yield from _flattened(tool.tools, tool.name)
        else:
            yield _Offered(tool, namespace)


def _described(tool: Tool) -> Json:
    if tool.type == "custom":
        return taking_free_text(tool.description, tool.format)
    return BUILT_IN.get(tool.type) or tool.model_dump(
        include={"description", "parameters", "strict"}, exclude_none=True
    )
