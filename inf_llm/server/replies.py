"""From the engine's events to OpenAI's reply shapes, whole or streamed."""

from __future__ import annotations

import time
import uuid
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..generation.request import TokenScore
from .engine import Event, Job
from .schemas import Chat, Completion

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # JSON has no -inf.


class Reply:
    """Turns each event into one choice's increment. The whole reply is the sum of these."""

    def __init__(
        self, body: Chat | Completion, jobs: Sequence[Job], model_name: str, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        self._body = body
        self._jobs = jobs
        self._tokenizer = tokenizer
        self._is_chat = isinstance(body, Chat)
        identifier = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._header = {"id": identifier, "created": int(time.time()), "model": model_name}
        self._generated = 0
        self._increments: list[list[Json]] = [[] for _ in jobs]
        self._offsets: Counter[int] = Counter()
        self._anchor = tokenizer.encode("a", add_special_tokens=False)

    def add(self, event: Event) -> Json:
        """Returns the chunk that a stream sends for it."""
        index, piece = event.job.index, event.piece
        is_first = not self._increments[index]
        self._generated += piece.token is not None
        choice = self._chat_increment(event, is_first) if self._is_chat else self._text_increment(event, is_first)
        choice |= {"index": index, "finish_reason": "stop" if piece.finish_reason == "eos" else piece.finish_reason}
        self._increments[index].append(choice)
        return self._chunk([choice])

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage()}

    def whole(self) -> Json:
        choices = []
        for increments in self._increments:
            choice = dict(increments[-1])
            if self._is_chat:
                del choice["delta"]
                choice["message"] = {
                    "role": "assistant",
                    "content": "".join(each["delta"]["content"] for each in increments),
                }
            else:
                choice["text"] = "".join(each["text"] for each in increments)
            if choice["logprobs"] is not None:
                choice["logprobs"] = {
                    key: [x for each in increments for x in each["logprobs"][key]] for key in choice["logprobs"]
                }
            choices.append(choice)
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._header | {"object": kind, "choices": choices, "usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        return self._header | {
            "object": "chat.completion.chunk" if self._is_chat else "text_completion",
            "choices": choices,
        }

    def _usage(self) -> Json:
        firsts = self._jobs[:: self._body.n]
        prompt = sum(len(job.request.prompt) + len(job.request.scored) for job in firsts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": sum(job.cached_tokens for job in firsts)},
        }

    def _chat_increment(self, event: Event, is_first: bool) -> Json:
        def entry(token: int, logprob: float) -> Json:
            text = self._spell(token)
            return {
                "token": text,
                "logprob": _finite(logprob),
                "bytes": None if "\ufffd" in text else list(text.encode()),
            }

        scores = () if event.piece.finish_reason == "eos" else event.scores
        content = [entry(s.token, s.logprob) | {"top_logprobs": [entry(*other) for other in s.top]} for s in scores]
        return {
            "delta": {"content": event.piece.text} | ({"role": "assistant"} if is_first else {}),
            "logprobs": None if event.job.request.top is None else {"content": content},
        }

    def _text_increment(self, event: Event, is_first: bool) -> Json:
        assert isinstance(self._body, Completion)
        request, index = event.job.request, event.job.index
        echoes = is_first and self._body.echo
        text = self._prompt_text(event.job) if is_first else ""
        if is_first and not echoes:
            self._offsets[index], text = len(text), ""
        if request.top is None:
            return {"text": text + event.piece.text, "logprobs": None}
        unscored = request.prompt if echoes else ()
        tokens = [self._spell(token) for token in (*unscored, *(score.token for score in event.scores))]
        *offsets, self._offsets[index] = accumulate(map(len, tokens), initial=self._offsets[index])
        logprobs = {
            "tokens": tokens,
            "token_logprobs": [None] * len(unscored) + [_finite(score.logprob) for score in event.scores],
            "top_logprobs": [None] * len(unscored) + list(map(self._alternatives, event.scores)),
            "text_offset": offsets,
        }
        return {"text": text + event.piece.text, "logprobs": logprobs}

    def _prompt_text(self, job: Job) -> str:
        assert isinstance(self._body, Completion)
        given = self._body.prompt
        if isinstance(given, str):
            return given
        prompt = given[0] if isinstance(given[0], int) else given[job.index // self._body.n]
        return prompt if isinstance(prompt, str) else self._decode([*job.request.prompt, *job.request.scored])

    def _alternatives(self, score: TokenScore) -> dict[str, float]:
        alternatives: dict[str, float] = {}
        for token, logprob in (*score.top, (score.token, score.logprob)):
            alternatives.setdefault(self._spell(token), _finite(logprob))
        return alternatives

    def _spell(self, token: int) -> str:
        """Decoded after another token, or SentencePiece would drop its leading space."""
        return self._decode([*self._anchor, token])[len(self._decode(self._anchor)) :]

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
