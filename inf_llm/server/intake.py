"""From a request's body to rows for the engine. All that can be wrong with it is found here."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..generation.pickers import Picker, Sampler
from ..generation.prompts import encode_chat
from ..generation.request import Request
from ..generation.running_batch import check_ids
from ..hf.tokens import encode_raw
from .engine import Engine
from .guided import GuidedPicker, find_grammar
from .schemas import ApiError, Chat, Completion

_DEFAULT_CHAT_TOKENS, _DEFAULT_COMPLETION_TOKENS = 4096, 16
_CHARACTERS_PER_TOKEN, _PIECE = 4, 2**16


class Intake:
    def __init__(self, engine: Engine, tokenizer: PreTrainedTokenizerBase) -> None:
        self._engine = engine
        self._limits = engine.limits
        self._tokenizer = tokenizer

    def requests(self, body: Chat | Completion) -> list[Request]:
        """`n` for each prompt."""
        try:
            prompts, grammar = self._prompts(body), find_grammar(body)
            return [self._request(body, ids, copy, grammar) for ids in prompts for copy in range(body.n)]
        except (ValueError, ModuleNotFoundError, RecursionError) as error:
            raise ApiError(400, str(error)) from error

    def _prompts(self, body: Chat | Completion) -> list[list[int]]:
        if isinstance(body, Chat):
            messages = [message.plain() for message in body.messages]
            self._refuse_early([message["content"] for message in messages])
            return [encode_chat(self._tokenizer, messages)]
        is_one = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
        prompts: list[Any] = [body.prompt] if is_one else list(body.prompt)
        if len(prompts) * body.n > self._limits.max_queue:
            raise ApiError(400, f"a request may ask for at most {self._limits.max_queue} choices", "prompt")
        for prompt in prompts:
            self._refuse_early([prompt] if isinstance(prompt, str) else [])
        return [encode_raw(self._tokenizer, prompt) if isinstance(prompt, str) else prompt for prompt in prompts]

    def _refuse_early(self, texts: Sequence[str]) -> None:
        """Count a suspiciously long prompt a piece at a time, so as to stop soon after the limit."""
        characters = sum(map(len, texts))
        if characters > _CHARACTERS_PER_TOKEN * self._limits.max_tokens:
            pieces = (text[start : start + _PIECE] for text in texts for start in range(0, len(text), _PIECE))
            counts = accumulate(len(encode_raw(self._tokenizer, piece, opens=False)) for piece in pieces)
            if any(count > 1.01 * self._limits.max_tokens for count in counts):  # Each cut may add a token.
                raise self._too_long(f"{characters:,} characters")

    def _too_long(self, what: str) -> ApiError:
        return ApiError(
            400,
            f"{what} exceed this server's limit of {self._limits.max_tokens:,} tokens",
            None,
            "context_length_exceeded",
        )

    def _request(self, body: Chat | Completion, ids: list[int], copy: int, grammar: str | None) -> Request:
        vocab_size = self._engine.runner.vocab_size
        if not check_ids(ids, vocab_size):
            raise ApiError(400, "the prompt is empty", "prompt")
        start, top = _scoring(body, len(ids))
        picker: Picker = Sampler(
            temperature=body.temperature,
            top_p=body.top_p,
            top_k=max(body.top_k, 0),
            seed=None if body.seed is None else body.seed + copy,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            repetition_penalty=body.repetition_penalty,
            prompt=ids,
        )
        return Request(
            prompt=ids[:start],
            scored=ids[start:],
            max_new_tokens=self._max_new_tokens(body, len(ids)),
            given=(),  # No sources are sent.
            stop=body.stop_strings,
            stop_tokens=check_ids(body.stop_token_ids, vocab_size),
            continues_text=isinstance(body, Completion),
            picker=picker if grammar is None else GuidedPicker(picker, grammar, self._tokenizer),
            top=top,
        )

    def _max_new_tokens(self, body: Chat | Completion, length: int) -> int:
        asked, room = body.max_tokens, self._limits.max_tokens - length
        if isinstance(body, Chat) and body.max_completion_tokens is not None:
            asked = body.max_completion_tokens
        if asked is None:
            asked = max(min(_DEFAULT_CHAT_TOKENS if isinstance(body, Chat) else _DEFAULT_COMPLETION_TOKENS, room), 1)
        if asked > room:
            raise self._too_long(f"{length:,} prompt tokens and {asked:,} new ones")
        return asked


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
