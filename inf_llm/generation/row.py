"""One request in a running batch: what it has still to read, and what it has produced."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..attention.steps import Role, Step, count_tokens, plan_causal, plan_prompt, split_chunks
from .context import Context
from .detokenizer import Detokenizer
from .pickers import Picker, greedy

_SCORED_AT_ONCE = 256  # Positions of one row that go through the LM head together, unless one step is longer.


@dataclass(frozen=True)
class TokenScore:
    """A token's log-probability, and the likeliest alternatives as (id, log-probability), best first."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Piece:
    """News of one row: `text` to append, and on its last piece why it ended: "eos", "stop" or "length"."""

    row: int
    text: str
    token: int | None
    finish_reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class Request:
    """Continue `context` with `prompt`, score the tokens `scored` after it, then generate.

    With `top` set, generated tokens are scored too, and each score has that many alternatives. `on_body`
    is given the context just before the prompt's closing steps: the point from which to ask something else.
    """

    context: Context
    prompt: Sequence[int]
    scored: Sequence[int] = ()
    max_new_tokens: int = 0
    min_new_tokens: int = 0
    end_tokens: Collection[int] = ()
    detokenizer: Detokenizer | None = None
    picker: Picker = greedy
    top: int | None = None
    on_body: Callable[[Context], None] | None = None


class Row:
    def __init__(self, number: int, request: Request, chunk_size: int) -> None:
        if not request.prompt and request.context.logits is None:
            raise ValueError(f"prompt {number} is empty")
        self.number = number
        self.request = request
        self.cache = request.context.cache.fork()
        self.reply: list[int] = []
        self.scores: list[TokenScore] = []
        self.finish_reason: str | None = None
        self.logits = None if request.prompt else request.context.logits

        config = self.cache.store.config
        # The last scored token is read only if generation is to follow it.
        scored = request.scored if request.max_new_tokens else request.scored[:-1]
        self._ids = [*request.prompt, *scored]
        self._read = 0
        steps = plan_prompt(len(request.prompt), config)
        body = [step for step in steps if step.role is Role.BULK] if request.on_body else []
        self._body_length = count_tokens(body)
        self._chunks = deque(split_chunks(body, chunk_size) + split_chunks(steps[len(body) :], chunk_size))
        self._chunks += split_chunks(plan_causal(len(scored), config), min(chunk_size, _SCORED_AT_ONCE))
        if self.logits is not None:
            self._score(self.logits[None])

    @property
    def unread(self) -> int:
        """Given tokens that are still to be read."""
        return max(len(self._ids) - self._read - len(self.reply), 0)

    @property
    def is_reading(self) -> bool:
        return bool(self._chunks)

    def context(self) -> Context:
        """What the row has read. The last token of a reply is not in it."""
        return Context(self.cache, (*self.request.context.ids, *self._ids[: self._read]), self.logits)

    def next_input(self) -> tuple[list[int], list[Step], int]:
        """Tokens, their steps, and how many of the last need logits."""
        steps = self._chunks[0] if self._chunks else [Step(1, Role.CAUSAL)]
        stop, prompt_length = self._read + count_tokens(steps), len(self.request.prompt)
        keep = stop - self._read if self._read >= prompt_length else int(stop == prompt_length)
        return self._ids[self._read : stop], steps, keep

    def advance(self, logits: Tensor) -> None:
        """Take the logits that `next_input` asked for."""
        self._read += count_tokens(self._chunks.popleft()) if self._chunks else 1
        self.logits = logits[-1].clone() if len(logits) else None
        self._score(logits)
        if self.request.on_body and self._read == self._body_length:
            self.request.on_body(Context(self.cache.fork(), self.context().ids))

    def produce(self) -> Piece:
        """Once everything is read: pick a token, or finish."""
        request, logits = self.request, self.logits
        if not request.max_new_tokens:
            self.finish_reason = "length"
            return Piece(self.number, "", None, self.finish_reason)
        assert logits is not None
        allowed = logits
        if len(self.reply) < request.min_new_tokens:
            allowed = logits.clone()
            allowed[[token for token in request.end_tokens if token < len(logits)]] = float("-inf")
        token = request.picker(allowed, self.reply)
        self.reply.append(token)
        self._ids.append(token)
        if request.top is not None:
            self.scores += _scores(logits[None], [token], request.top)

        detokenizer, text = request.detokenizer, ""
        if token in request.end_tokens:
            self.finish_reason = "eos"
        else:
            text = detokenizer.push(token) if detokenizer else ""
            self.finish_reason = "length" if len(self.reply) == request.max_new_tokens else None
        if detokenizer:
            text += detokenizer.flush() if self.finish_reason else ""
            self.finish_reason = "stop" if detokenizer.has_stopped else self.finish_reason
        return Piece(self.number, text, token, self.finish_reason)

    def _score(self, logits: Tensor) -> None:
        if tokens := self.request.scored[len(self.scores) : len(self.scores) + len(logits)]:
            self.scores += _scores(logits[: len(tokens)], tokens, self.request.top or 0)


def _scores(logits: Tensor, tokens: Sequence[int], top: int) -> list[TokenScore]:
    logprobs = logits.log_softmax(-1)
    chosen = logprobs[list(range(len(tokens))), list(tokens)].tolist()
    values, ids = (x.tolist() for x in logprobs.topk(min(top, logprobs.shape[-1])))
    return [TokenScore(token, chosen[i], tuple(zip(ids[i], values[i], strict=True))) for i, token in enumerate(tokens)]
