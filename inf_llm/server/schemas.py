"""What a request may hold."""

from __future__ import annotations

from typing import Annotated, Literal, TypeVar, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ..storage.json_files import Json
from .errors import ApiError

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
_HARMLESS = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "prompt_cache_key",
    "safety_identifier",
    "request_id",
    "guided_decoding_backend",
    "prompt_cache_retention",
    "parallel_tool_calls",
}
# ...and these do not at the values given. For any other field, only an empty or false value is accepted.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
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

_OFF_IF_EMPTY = {"logit_bias", "min_p", "ignore_eos", "tools", "chat_template_kwargs", "reasoning_effort"}


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(_Fields):
    include_usage: bool = False


class JsonSchema(_Fields):
    definition: Json = Field({}, alias="schema")


class ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(_Fields):
    """vLLM's present name for the guided_ fields."""

    model_config = ConfigDict(extra="forbid")
    schema_: Json | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: List[str] | None = None
    json_object: bool = False


StopString = Annotated[str, Field(max_length=1000)]


class Generation(_Fields):
    """The fields that both routes take."""

    model: str = ""
    n: int = Field(1, ge=1, le=64)
    max_tokens: int | None = Field(None, ge=0)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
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
    response_format: ResponseFormat = ResponseFormat(type="text")
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: List[str] | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs(json=None)
    min_tokens: int = Field(0, ge=0)
    include_sources: bool = False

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


class TextPart(_Fields):
    type: Literal["text"]
    text: str


class ChatMessage(_Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | List[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: List[Json] = Field([], max_length=1024)
    tool_call_id: str | None = None

    def plain(self) -> Json:
        content = "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        others = self.model_dump(exclude_defaults=True, exclude={"content", "reasoning"})
        if self.reasoning:
            others["reasoning_content"] = self.reasoning
        return others | {"role": "system" if self.role == "developer" else self.role, "content": content}


class Function(_Fields):
    model_config = ConfigDict(extra="allow")
    name: str


class Tool(_Fields):
    type: Literal["function"]
    function: Function


class Templated(_Fields):
    """What goes to the chat template."""

    messages: List[ChatMessage] = Field(min_length=1, max_length=10_000)
    tools: List[Tool] = Field([], max_length=1024)
    chat_template_kwargs: Json = {}
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    @property
    def template_arguments(self) -> Json:
        names = {"tools", "enable_thinking", "reasoning_effort", "continue_final_message"}
        flat = self.model_dump(include=names, exclude_defaults=True)
        if twice := [name for name, value in flat.items() if self.chat_template_kwargs.get(name, value) != value]:
            raise ApiError(400, f"{twice[0]} contradicts chat_template_kwargs", twice[0])
        return self.chat_template_kwargs | flat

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
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True


class TokenizeText(_Fields):
    model: str = ""
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(Templated):
    model: str = ""
    add_special_tokens: Literal[False] = False
    return_token_strs: bool = False


class Detokenize(_Fields):
    model: str = ""
    tokens: List[int]


Body = TypeVar("Body", bound=_Fields)


def parse(schema: type[Body], body: object) -> Body:
    if not isinstance(body, dict):
        raise ApiError(400, "the body must be a JSON object")
    body = {name: value for name, value in body.items() if value or name not in _OFF_IF_EMPTY}
    for name, value in body.items():
        is_neutral = value is None or name in _HARMLESS or (value in _NEUTRAL[name] if name in _NEUTRAL else not value)
        if name not in schema.model_fields and not is_neutral:
            raise ApiError(400, f"{name} is not supported with this value", name, "unsupported_parameter")
    try:
        return schema.model_validate(body)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = [str(part) for part in first["loc"]] or ["the body"]
        raise ApiError(400, f"{'.'.join(place)}: {first['msg']}", place[0]) from error
