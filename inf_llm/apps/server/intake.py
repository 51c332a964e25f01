"""From a request's body to rows for the engine. All that can be wrong with it is found here."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from ...chat_format import grammars
from ...chat_format.call_parser import Tool, function_of
from ...chat_format.dialect import dialect_of
from ...chat_format.histories import plainer, with_one_system_message
from ...chat_format.messages import Message
from ...chat_format.prompts import encode_rendered, end_token_ids, render_shielded
from ...chat_format.reply_parser import require_call_format
from ...generation.guided import GuidedPicker, grammar_for
from ...generation.pickers import Picker, Sampler, ThinkingBudget, models_own_sampling
from ...generation.request import Request
from ...generation.running_batch import check_ids
from ...hf.text.chat_template import Arguments
from ...hf.text.tokens import encode_raw
from ...storage.json_files import Json
from ..loading.truncation import has_more_tokens
from .engine import Engine
from .errors import TOO_LONG, ApiError
from .schemas import SAMPLING_FIELDS, AllowedTools, Chat, Completion, Generation, Templated, TokenizeText

_DEFAULT_CHAT_TOKENS = 4096
_DEFAULT_COMPLETION_TOKENS = 16
_NO_THINKING = {("enable_thinking", False), ("reasoning_effort", "none")}


@contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except (ValueError, ModuleNotFoundError, RecursionError) as error:
        raise ApiError(400, str(error)) from error


class Intake:
    """`arguments` are the defaults for the chat template."""

    def __init__(self, engine: Engine, tokenizer: PreTrainedTokenizerBase, arguments: Arguments) -> None:
        self._limits = engine.limits
        self._vocab_size = engine.runner.vocab_size
        self._tokenizer = tokenizer
        self._arguments = arguments
        self._end_tokens = end_token_ids(engine.runner.model, tokenizer)
        self._sampling = models_own_sampling(engine.runner.model)

    def requests(self, body: Chat | Completion) -> list[Request]:
        """`n` for each prompt."""
        with refusing():
            bases = [self._request(body, ids) for ids in self._prompts(body)]
            sampling = self._sampling_of(body)
            grammar = self._grammar(body, bases[0])
            guide = grammar and GuidedPicker(grammar, self._tokenizer, self._end_tokens)
        if grammar and body.ignore_eos:
            raise ApiError(400, "ignore_eos would go on past the end of the output format", "ignore_eos")
        if grammar and body.min_tokens:
            raise ApiError(400, "min_tokens would go on past the end of the output format", "min_tokens")

        def picker(request: Request, copy: int) -> Picker:
            seen = [*request.prompt, *request.scored] if request.scored else request.prompt
            sampler = Sampler(**sampling, seed=None if body.seed is None else body.seed + copy, prompt=seen)
            own = self._within_its_budget(sampler, body, request)
            return guide.around(own) if guide else own

        return [replace(base, picker=picker(base, copy)) for base in bases for copy in range(body.n)]

    def tokens(self, body: TokenizeText | Templated) -> list[int]:
        with refusing():
            if isinstance(body, Templated):
                return self._chat_ids(body, self._limits.max_request_tokens)
            self._refuse_early(body.prompt, self._limits.max_request_tokens)
            return encode_raw(self._tokenizer, body.prompt, () if body.add_special_tokens else None)

    def _grammar(self, body: Chat | Completion, request: Request) -> str | None:
        answer = _answer_grammar(body)
        if not isinstance(body, Chat):
            return grammar_for(self._tokenizer, request, answer, must_call=False)
        choice = body.tool_choice
        must_call = (
            choice.allowed_tools.mode == "required"
            if isinstance(choice, AllowedTools)
            else choice not in ("auto", "none")
        )
        is_strict = any(function_of(tool).get("strict") for tool in request.tools)
        if not (answer or must_call or is_strict or isinstance(choice, AllowedTools)):
            return None
        return grammar_for(self._tokenizer, request, answer, must_call, body.opens_reply)

    def _within_its_budget(self, picker: Picker, body: Chat | Completion, request: Request) -> Picker:
        reasoning = dialect_of(self._tokenizer).reasoning if isinstance(body, Chat) else None
        if not isinstance(body, Chat) or reasoning is None:
            return picker
        unheeded = body.hints.items() - self._heeded(body.hints).items()
        budget = 0 if unheeded & _NO_THINKING else body.thinking_budget
        return (
            picker if budget is None else ThinkingBudget.of(picker, budget, self._tokenizer, reasoning, request.prompt)
        )

    def _prompts(self, body: Chat | Completion) -> Iterator[list[int]]:
        prompts = [] if isinstance(body, Chat) else body.prompts
        if max(len(prompts), 1) * body.n > self._limits.max_queue:
            raise ApiError(400, f"a request may ask for at most {self._limits.max_queue} choices", "n")
        if isinstance(body, Chat):
            yield self._chat_ids(body, self._limits.max_tokens)
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        if len(texts) > 1:
            self._refuse_early("".join(texts), self._limits.max_request_tokens)
        for prompt in prompts:
            if isinstance(prompt, str):
                self._refuse_early(prompt, self._limits.max_tokens)
                yield encode_raw(self._tokenizer, prompt)
            else:
                yield prompt

    def _chat_ids(self, body: Templated, limit: int) -> list[int]:
        messages = body.plain_messages
        arguments = body.template_arguments | self._heeded(body.hints)
        self._refuse_early("".join(message["content"] for message in messages), limit)
        text = self._rendered(messages, body.opens_reply, {**self._arguments, **arguments})
        if arguments or any(message.get("tool_calls") for message in messages):
            self._refuse_early(text, limit)
        return encode_rendered(self._tokenizer, text)

    def _heeded(self, hints: Json) -> Json:
        """Those that the template takes."""
        heeded = {}
        for name, value in hints.items():
            with suppress(ValueError):
                render_shielded(self._tokenizer, [{"role": "user", "content": "."}], True, {name: value})
                heeded[name] = value
        return heeded

    def _rendered(self, messages: Sequence[Message], opens_reply: bool, arguments: Arguments) -> str:
        if not dialect_of(self._tokenizer).takes_later_system:
            messages = with_one_system_message(messages)
        try:
            return render_shielded(self._tokenizer, messages, opens_reply, arguments)
        except ValueError:
            for simpler in plainer(messages):
                with suppress(ValueError):
                    return render_shielded(self._tokenizer, simpler, opens_reply, arguments)
            raise

    def _refuse_early(self, text: str, limit: int) -> None:
        if has_more_tokens(self._tokenizer, text, limit):
            raise _too_long(f"{len(text):,} characters", limit)

    def _sampling_of(self, body: Chat | Completion) -> Json:
        try:
            bias = {int(token): value for token, value in body.logit_bias.items()}
        except ValueError as error:
            raise ApiError(400, "the keys of logit_bias must be token ids", "logit_bias") from error
        check_ids(bias, self._vocab_size)
        sampling = (
            body.model_dump(include=SAMPLING_FIELDS) if body.model_fields_set & SAMPLING_FIELDS else self._sampling
        )
        return sampling | {"top_k": max(sampling.get("top_k", 0), 0), "logit_bias": bias}

    def _request(self, body: Chat | Completion, ids: list[int]) -> Request:
        if not ids:
            raise ApiError(400, "the prompt is empty", "prompt")
        max_new_tokens = self._max_new_tokens(body, len(ids))
        start, top = _scoring(body, len(ids))
        request = replace(
            Request.to_score(array("i", check_ids(ids, self._vocab_size)[:start]), ids[start:], top),
            max_new_tokens=max_new_tokens,
            min_new_tokens=body.min_tokens,
            given=_given(body) if body.include_sources else (),
            stop=body.stop_strings,
            stop_tokens=check_ids(body.stop_token_ids, self._vocab_size),
            ignores_eos=body.ignore_eos,
        )
        if not isinstance(body, Chat):
            return request
        tools = _callable_tools(body)
        if tools:
            require_call_format(self._tokenizer)
        calls_once = not body.parallel_tool_calls or not isinstance(body.tool_choice, str | AllowedTools)
        return replace(request, is_chat=True, tools=tools, max_calls=1 if calls_once else None)

    def _max_new_tokens(self, body: Chat | Completion, length: int) -> int:
        asked = body.max_tokens
        room = self._limits.max_tokens - length
        if isinstance(body, Chat) and body.max_completion_tokens is not None:
            asked = body.max_completion_tokens
        if asked is None:
            asked = _DEFAULT_CHAT_TOKENS if isinstance(body, Chat) else _DEFAULT_COMPLETION_TOKENS
        if room < min(abs(asked), 1):
            raise _too_long(f"{length:,} prompt tokens and a reply", self._limits.max_tokens)
        ceiling = room if asked < 0 else min(asked, room)
        if body.min_tokens > ceiling:
            raise ApiError(400, f"min_tokens is more than the {ceiling:,} that a reply may have", "min_tokens")
        return ceiling


def _answer_grammar(body: Generation) -> str | None:
    """For the one output format that the request may name."""
    others = body.structured_outputs
    schemas = (body.guided_json, others.schema_, {"type": "object"} if others.json_object else None)
    named = [
        grammars.of_a_response_format(body.response_format),
        *(grammars.of_a_schema(schema) for schema in schemas if schema is not None),
        *map(grammars.of_a_pattern, filter(None, (body.guided_regex, others.regex))),
        *map(grammars.of_choices, filter(None, (body.guided_choice, others.choice))),
    ]
    first, *rest = [*filter(None, named), None]
    if any(rest):
        raise ValueError(
            "give only one of response_format, structured_outputs, guided_json, guided_regex and guided_choice"
        )
    return first


def _callable_tools(body: Chat) -> Sequence[Tool]:
    tools = body.template_arguments.get("tools") or []
    choice = body.tool_choice
    if choice == "none":
        return ()
    if not isinstance(choice, str):
        names = [
            each.function.name
            for each in (choice.allowed_tools.tools if isinstance(choice, AllowedTools) else [choice])
        ]
        tools = [tool for tool in tools if function_of(tool).get("name") in names]
    if not tools and choice != "auto":
        raise ApiError(400, "tool_choice asks for a tool that is not among the tools", "tool_choice")
    return tools


def _given(body: Chat | Completion) -> list[str] | None:
    """The texts that sources are cited from. For a completion it is the text of its ids."""
    return [message["content"] for message in body.plain_messages] if isinstance(body, Chat) else None


def _too_long(what: str, limit: int) -> ApiError:
    return ApiError(400, f"{what} exceed this server's limit of {limit:,} tokens", None, TOO_LONG)


def _scoring(body: Chat | Completion, length: int) -> tuple[int, int | None]:
    """The first prompt token to score, and how many alternatives to give; None for no scores at all."""
    if isinstance(body, Chat):
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs=true", "top_logprobs")
        return length, body.top_logprobs if body.logprobs else None
    top = None if body.logprobs is False else body.logprobs
    is_scored = body.echo and top is not None
    if body.logprob_start_len > (length if is_scored else 0):
        raise ApiError(
            400,
            f"logprob_start_len needs echo and logprobs, and is at most the prompt's {length} tokens",
            "logprob_start_len",
        )
    return max(body.logprob_start_len, 1) if is_scored else length, top
