"""One request in a running batch: what it has still to read, and what it has produced."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..attention.scheduler import Chunk
from ..chat_format.reply_parser import Parts, ReplyParser
from ..kernels.pages import to_device
from ..pieces.store import Reuse
from ..rows.context_manager import ContextManager
from ..rows.driver import Backlog, Script
from ..rows.finder import Finder
from ..rows.reading import Reading, Tokens
from ..sources.attribution import Exchange
from ..sources.citations import Citation, cite
from .context import Context
from .detokenizer import Detokenizer
from .pickers import FAILED
from .request import Piece, Request, TokenScore

_SCORED_AT_ONCE = 256  # Positions of one row that go through the LM head together, unless one step is longer.
_LEAD_IN = 64
_NOT_FINITE = "the logits are not finite; the weights may be damaged, or the dtype too narrow (try bfloat16 or float32)"


class Row:
    def __init__(
        self,
        number: int,
        request: Request,
        context: Context,
        chunk_size: int,
        finder: Finder | None,
        reuse: Reuse | None,
    ) -> None:
        if not request.prompt and context.logits is None:
            raise ValueError(f"prompt {number} is empty")
        self.number = number
        self.request = request
        self.reply: list[int] = []
        self.said: list[Parts] = []  # The request's, parted.
        self.scores: list[TokenScore] = []
        self.finish_reason: str | None = None
        self.logits = None if request.prompt else context.logits
        self.history = context.history.fork()
        self.history.body.tokens_reused = 0
        self.backlog = Backlog(self.history.num_tokens)
        self._reading = Reading(finder, chunk_size, reuse and replace(reuse, realm=request.realm))
        self._calls = 0
        self._has_bad_score = False
        # The last scored token is read only if generation is to follow it.
        scored = request.scored if request.max_new_tokens else request.scored[:-1]
        self._earlier = context.tokens
        self._ids = array("i", request.prompt) + array("i", scored)
        if request.prompt:
            self.backlog.add(len(request.prompt), self._read_prompt)
        if scored:
            self._read_on(scored, replace(self._reading, chunk_size=min(chunk_size, _SCORED_AT_ONCE)))
        if self.logits is not None:
            self._score(self.logits[None])

    def _read_prompt(self, numbers: range) -> Script:
        request = self.request
        listener = request.on_body and partial(
            _tell_of_body, request.on_body, self.history, self._earlier, request.prompt
        )
        reading = replace(self._reading, before_request=listener)
        return self.history.read_prompt(Tokens(request.prompt, numbers), reading, request.is_background)

    def _read_on(self, ids: Sequence[int], reading: Reading) -> None:
        self.backlog.add(len(ids), lambda numbers: self.history.read_on(Tokens(ids, numbers), reading))

    def prepare_reply(self, tokenizer: PreTrainedTokenizerBase, end_tokens: Collection[int]) -> None:
        request = self.request
        self._tokenizer = tokenizer
        self._end_tokens = {*(() if request.ignores_eos else end_tokens), *request.stop_tokens}
        before = [*self._earlier[-len(request.said) - _LEAD_IN :], *self._ids[-len(request.said) - _LEAD_IN :]]
        if request.is_chat:
            parser = ReplyParser(tokenizer, before[: len(before) - len(request.said)], request.tools)
            self._detokenizer = Detokenizer(tokenizer, (), request.stop, parser)
        else:
            self._detokenizer = Detokenizer(tokenizer, () if request.stands_alone else before, request.stop)
        self.said = [self._detokenizer.push(token) for token in request.said]

    @property
    def unread(self) -> int:
        """Given tokens that are still to be read."""
        return 0 if self.reply else self.backlog.unread

    def context(self) -> Context:
        """What the row has read. The last token of a reply is not in it."""
        return Context(self.history, self._earlier + self._ids[: self.backlog.done], self.logits)

    def exchange(self) -> Exchange:
        """For `attribute`, once it has replied."""
        prompt = [*self._earlier, *self._ids[: len(self._ids) - len(self.reply)]]
        said = len(prompt) - len(self.request.said)
        return Exchange(
            prompt[:said], [*prompt[said:], *self.reply], self.history if self.history.way.is_exact else None
        )

    def read_so_far(self) -> Context:
        """For a row that is given up: as much of its prompt as has been dealt with."""
        history = self.history.head(
            min(self.history.way.num_read(self.history), len(self._earlier) + len(self.request.prompt))
        )
        return Context(history, (self._earlier + self._ids)[: history.num_tokens])

    def input_for(self, chunk: Chunk) -> tuple[list[int], int]:
        """A chunk's tokens, and how many of the last need logits."""
        given = chunk.given
        prompt_length = len(self.request.prompt)
        tokens = [*chunk.lead, *self._ids[given.start : given.stop]]
        if given.start >= prompt_length:
            return tokens, len(given)
        ends_the_prompt = bool(given) and given.stop == prompt_length
        return tokens, 1 if ends_the_prompt and not self.request.is_background else 0

    def advance(self, chunk: Chunk, logits: Tensor) -> None:
        """Take the logits that `input_for` asked for."""
        if not chunk.given:
            return
        self.logits = logits[-1].clone() if len(logits) else None
        self._score(logits)
        if self.request.on_prompt and chunk.given.stop == len(self.request.prompt):
            self.request.on_prompt(self.context())

    def pick(self) -> Tensor:
        """The next token, still on the device."""
        logits = self.logits
        assert logits is not None
        if len(self.reply) < self.request.min_new_tokens:
            ends = to_device([token for token in self._end_tokens if token < len(logits)], logits.device)
            logits = logits.index_fill(0, ends, -torch.inf)
        return torch.where(logits.max().isfinite(), self.request.picker(logits, self.reply), FAILED)

    def accept(self, token: int | None) -> Piece:
        """Take the token that was picked; None if the request asks for none."""
        request = self.request
        if token is None and self.logits is not None and not self.logits.max().isfinite():
            token = FAILED
        if token == FAILED or self._has_bad_score:
            self.finish_reason = "error"
            return Piece(self.number, "", None, "error", error=getattr(request.picker, "error", None) or _NOT_FINITE)
        if token is None:
            self.finish_reason = "length"
            return Piece(self.number, "", None, self.finish_reason)
        self.reply.append(token)
        self._ids.append(token)
        if request.top is not None and self.logits is not None:
            self.scores += _scores(self.logits[None], [token], request.top)
        is_end = token in self._end_tokens
        is_full = len(self.reply) == request.max_new_tokens
        parts = self._detokenizer.push(None if is_end else token, is_full)
        calls = parts.tool_calls[: None if request.max_calls is None else request.max_calls - self._calls]
        self._calls += len(calls)
        if self._detokenizer.stop_string or self._calls == request.max_calls:
            self.finish_reason = "stop"
        elif is_end or is_full:
            self.finish_reason = "eos" if is_end else "length"
        else:
            self._read_on([token], self._reading)
        return Piece(
            self.number,
            parts.text,
            token,
            self.finish_reason,
            self.sources() if self.finish_reason else (),
            parts.reasoning,
            calls,
            instructions_cut=self.history.instructions_cut,
            stop_string=self._detokenizer.stop_string,
        )

    def sources(self) -> tuple[Citation, ...]:
        return cite(self._tokenizer, self.history, self.request.given)

    def _score(self, logits: Tensor) -> None:
        if tokens := self.request.scored[len(self.scores) : len(self.scores) + len(logits)]:
            scores = _scores(logits[: len(tokens)], tokens, self.request.top or 0)
            self.scores += scores
            self._has_bad_score |= any(math.isnan(score.logprob) for score in scores)


def _tell_of_body(
    listener: Callable[[Context], None], row: ContextManager, earlier: array[int], prompt: Sequence[int], length: int
) -> None:
    history = row.head(length)
    listener(Context(history, earlier + array("i", prompt[: history.num_tokens - len(earlier)])))


def _scores(logits: Tensor, tokens: Sequence[int], top: int) -> list[TokenScore]:
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(1, to_device(tokens, logits.device)[:, None])[:, 0].tolist()
    if not top:
        return list(map(TokenScore, tokens, chosen))
    values, ids = (x.tolist() for x in logprobs.topk(min(top, logprobs.shape[-1])))
    return [TokenScore(token, chosen[i], tuple(zip(ids[i], values[i], strict=True))) for i, token in enumerate(tokens)]
