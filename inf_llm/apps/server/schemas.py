"""What a request may hold."""

from __future__ import annotations

import re
from typing import Annotated, Literal, TypeVar, cast

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator

from ...chat_format.histories import as_a_call
from ...storage.json_files import Json
from .client_tools import taking_free_text
from .errors import ApiError
from .history import latest_request, mended, placeholder, without_billing_line

MAX_ALTERNATIVES = 20
SAMPLING_FIELDS = {
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
}
Item = TypeVar("Item")
List = Annotated[list[Item], Field(fail_fast=True)]  # An error for each of a million items would take gigabytes.

# Fields of other servers. These never change a result...
_HARMLESS = frozenset(
    """user metadata store service_tier safety_identifier request_id session_id user_profile_id workspace_id
    client_metadata inference_geo speed stream_options timeout priority guided_decoding_backend parallel_tool_calls
    prediction prompt_cache_key prompt_cache_options prompt_cache_retention cache_control cache_prompt cache_salt
    id_slot keep_alive repeat_last_n""".split()
)
# ...these are only ceilings or hints, for a history that would not fit or for work that this server never does...
_HINTS = frozenset(
    """context_management diagnostics verbosity max_tool_calls server_timeout_minutes fallbacks fallback_credit_token
    resumption billing_policy access_programs storage_routing background_options image betas anthropic_beta
    anthropic_version include_reasoning provider route transforms""".split()
)
# ...and these change nothing at the values given. For any other field, only an empty or false value is accepted.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "repeat_penalty": (1,),
    "tfs_z": (1,),
    "top_a": (0,),
    "length_penalty": (1,),
    "typical_p": (1,),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "add_generation_prompt": (True,),
    "add_special_tokens": (True,),
    "do_sample": (True,),
    "prompt_logprobs": (),
}

_ROLES = {"developer": "system", "function": "tool"}
_OFF_IF_EMPTY = {"logit_bias", "min_p", "ignore_eos", "tools", "chat_template_kwargs", "reasoning_effort"}


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(Fields):
    include_usage: bool = False


class StructuredOutputs(Fields):
    """vLLM's present name for the guided_ fields."""

    model_config = ConfigDict(extra="forbid")
    schema_: Json | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: List[str] | None = None
    json_object: bool = False


StopString = Annotated[str, Field(max_length=1000)]


class Generation(Fields):
    """The fields that both routes take."""

    model: str = ""
    n: int = Field(1, ge=1, le=64)
    max_tokens: int | None = Field(None, ge=-1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    usage: Json = {}  # OpenRouter's way to ask for it.
    stop: StopString | Annotated[List[StopString], Field(max_length=64)] = ""
    stop_token_ids: List[int] = Field([], max_length=1024)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    ignore_eos: bool = False
    seed: int | None = None
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=10)
    response_format: Json = {"type": "text"}
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: List[str] | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs(json=None)
    min_tokens: int = Field(0, ge=0)
    include_sources: bool = False

    @property
    def streams_usage(self) -> bool:
        return self.stream_options.include_usage or bool(self.usage.get("include"))

    @property
    def stop_strings(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]


class Completion(Generation):
    prompt: str | List[str] | List[int] | List[List[int]]
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)] | Literal[False] = False
    logprob_start_len: int = Field(-1, ge=-1)

    @property
    def prompts(self) -> list[str | list[int]]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return cast(list[str | list[int]], [self.prompt] if is_one else self.prompt)


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | List[Json] = ""
    refusal: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: List[Json] = Field([], max_length=1024)
    function_call: Json | None = None
    tool_call_id: str | None = None

    def plain(self, is_asked_about: bool) -> Json:
        role = _ROLES.get(self.role, self.role)
        parts = [{"type": "text", "text": self.content}] if isinstance(self.content, str) else self.content
        content = "\n".join(_text_of(part, is_asked_about) for part in parts)
        if role == "system":
            content = without_billing_line(content)
        message = self.model_dump(exclude_defaults=True, include={"name", "reasoning_content", "tool_call_id"})
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if calls := self.tool_calls or ([{"function": self.function_call}] if self.function_call else []):
            message["tool_calls"] = mended(list(map(as_a_call, calls)))
        return message | {"role": role, "content": content or self.refusal}


def _text_of(part: Json, is_asked_about: bool) -> str:
    kind = str(part.get("type"))
    text = part.get(kind) if kind in ("text", "refusal") else None
    return text if isinstance(text, str) else placeholder(kind, is_asked_about, "messages")


class Function(Fields):
    model_config = ConfigDict(extra="allow")
    name: str


class FunctionTool(Fields):
    type: Literal["function"]
    function: Function


class Custom(Fields):
    name: str
    description: str | None = None
    format: Json | None = None


class CustomTool(Fields):
    type: Literal["custom"]
    custom: Custom

    @property
    def function(self) -> Function:
        return Function(name=self.custom.name, **taking_free_text(self.custom.description, self.custom.format))


Tool = Annotated[FunctionTool | CustomTool, Field(discriminator="type")]


class Reasoning(Fields):
    """As OpenRouter has it, or with a `type` as DeepSeek and Anthropic do."""

    effort: str | None = None
    enabled: bool | None = None
    type: str | None = None
    budget: int | None = Field(default=None, ge=0, validation_alias=AliasChoices("max_tokens", "budget_tokens"))

    @property
    def is_on(self) -> bool | None:
        return self.enabled if self.type is None else self.type != "disabled"


class Allowed(Fields):
    mode: Literal["auto", "required"]
    tools: List[Tool] = Field(max_length=1024)


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class Templated(Fields):
    """What goes to the chat template."""

    messages: List[ChatMessage] = Field(min_length=1, max_length=10_000)
    tools: List[Tool] = Field([], max_length=1024)
    chat_template_kwargs: Json = {}
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    thinking: Reasoning = Reasoning()
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    @property
    def plain_messages(self) -> list[Json]:
        latest = latest_request([message.role for message in self.messages])
        return [message.plain(number == latest) for number, message in enumerate(self.messages)]

    @property
    def hints(self) -> Json:
        """How much to reason. They go to the template only if it takes them."""
        switches = (self.enable_thinking, self.thinking.is_on, self.reasoning.is_on)
        given = {
            "enable_thinking": next((is_on for is_on in switches if is_on is not None), None),
            "reasoning_effort": self.reasoning_effort or self.reasoning.effort,
        }
        return self._agreeing({name: value for name, value in given.items() if value is not None})

    @property
    def template_arguments(self) -> Json:
        flat = self.model_dump(include={"continue_final_message"}, exclude_defaults=True)
        if self.tools:
            flat["tools"] = [{"type": "function", "function": tool.function.model_dump()} for tool in self.tools]
        return self.chat_template_kwargs | self._agreeing(flat)

    def _agreeing(self, flat: Json) -> Json:
        if twice := [name for name, value in flat.items() if self.chat_template_kwargs.get(name, value) != value]:
            raise ApiError(400, f"{twice[0]} contradicts chat_template_kwargs", twice[0])
        return flat

    @property
    def opens_reply(self) -> bool:
        if (
            self.continue_final_message
            and self.add_generation_prompt
            and "add_generation_prompt" in self.model_fields_set
        ):
            raise ApiError(400, "continue_final_message contradicts add_generation_prompt", "continue_final_message")
        return self.add_generation_prompt and not self.continue_final_message


class Chat(Generation, Templated):
    max_completion_tokens: int | None = Field(None, ge=-1)
    thinking_token_budget: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    tool_choice: Literal["auto", "none", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True

    @property
    def thinking_budget(self) -> int | None:
        budgets = (self.thinking_token_budget, self.thinking.budget, self.reasoning.budget)
        return min((budget for budget in budgets if budget is not None), default=None)


class TokenizeText(Fields):
    model: str = ""
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(Templated):
    model: str = ""
    add_special_tokens: Literal[False] = False
    return_token_strs: bool = False


class Detokenize(Fields):
    model: str = ""
    tokens: List[int]


Body = TypeVar("Body", bound=Fields)


def parse(schema: type[Body], body: object) -> Body:
    if not isinstance(body, dict):
        raise ApiError(400, "the body must be a JSON object")
    body = {name: _whole(value) for name, value in body.items() if value or name not in _OFF_IF_EMPTY}
    for name in body:
        if name not in schema.model_fields and not _changes_nothing(name, body):
            raise ApiError(400, f"{name} is not supported with this value", name, "unsupported_parameter")
    return validated(schema, body)


def validated(schema: type[Body], body: object) -> Body:
    try:
        return schema.model_validate(body)
    except ValidationError as error:
        first = max(
            error.errors(include_input=False), key=lambda each: len(each["loc"])
        )  # Of a union's, the telling one.
        place = [str(part) for part in first["loc"]] or ["the body"]
        raise ApiError(400, f"{'.'.join(place)}: {first['msg']}", place[0]) from error


def _whole(value: object) -> object:
    """Some clients write every number with a point."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _changes_nothing(name: str, body: Json) -> bool:
    value = body[name]
    name = re.sub("(?<=[a-z])[A-Z]", lambda capital: f"_{capital[0].lower()}", name)
    neutral = (1, body.get("n")) if name == "best_of" else _NEUTRAL.get(name)
    return value is None or name in _HARMLESS | _HINTS or (not value if neutral is None else value in neutral)
