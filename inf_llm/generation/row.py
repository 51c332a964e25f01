"""One request in a running batch: what it has still to read, and what it has produced."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..attention.scheduler import Chunk, Reading
from ..kernels.pages import to_device
from ..lookup.transcript import Finder
from .citations import Citation, cite
from .context import Context
from .detokenizer import Detokenizer
from .request import Piece, Request, TokenScore

_SCORED_AT_ONCE = 256  # Positions of one row that go through the LM head together, unless one step is longer.


class Row:
    def __init__(self, number: int, request: Request, context: Context, chunk_size: int, finder: Finder | None) -> None:
        if not request.prompt and context.logits is None:
            raise ValueError(f"prompt {number} is empty")
        self.number = number
        self.request = request
        self.reply: list[int] = []
        self.scores: list[TokenScore] = []
        self.finish_reason: str | None = None
        self.logits = None if request.prompt else context.logits
        self.reading = Reading(context.cache.fork(), finder)
        self._chunk_size = chunk_size
        # The last scored token is read only if generation is to follow it.
        scored = request.scored if request.max_new_tokens else request.scored[:-1]
        self._earlier, self._ids = context.ids, [*request.prompt, *scored]
        self.reading.add_prompt(request.prompt, chunk_size, request.reread, parts_body=bool(request.on_body))
        self.reading.add_causal(scored, min(chunk_size, _SCORED_AT_ONCE))
        if self.logits is not None:
            self._score(self.logits[None])

    def prepare_reply(self, tokenizer: PreTrainedTokenizerBase, end_tokens: Collection[int]) -> None:
        request, self._tokenizer = self.request, tokenizer
        self._end_tokens = {*end_tokens, *request.stop_tokens}
        before = (self._ids or self._earlier) if request.continues_text else ()
        self._detokenizer = Detokenizer(tokenizer, before, request.stop)

    @property
    def unread(self) -> int:
        """Given tokens that are still to be read."""
        return 0 if self.reply else self.reading.unread

    def context(self) -> Context:
        """What the row has read. The last token of a reply is not in it."""
        return Context(self.reading.row, (*self._earlier, *self._ids[: self.reading.done]), self.logits)

    def input_for(self, chunk: Chunk) -> tuple[list[int], int]:
        """A chunk's tokens, and how many of the last need logits."""
        if chunk.ids:
            return list(chunk.ids), 0
        stop, prompt_length = chunk.start + chunk.size, len(self.request.prompt)
        return self._ids[chunk.start : stop], chunk.size if chunk.start >= prompt_length else int(stop == prompt_length)

    def advance(self, chunk: Chunk, logits: Tensor) -> None:
        """Take the logits that `input_for` asked for."""
        if chunk.ids:
            return
        self.logits = logits[-1].clone() if len(logits) else None
        self._score(logits)
        if self.request.on_body and self.reading.done == self.reading.body:
            self.request.on_body(Context(self.reading.row.fork(), self.context().ids))

    def pick(self) -> Tensor:
        """The next token, still on the device."""
        logits = self.logits
        assert logits is not None
        if len(self.reply) < self.request.min_new_tokens:
            ends = to_device([token for token in self._end_tokens if token < len(logits)], logits.device)
            logits = logits.index_fill(0, ends, -torch.inf)
        return self.request.picker(logits, self.reply)

    def accept(self, token: int | None) -> Piece:
        """Take the token that was picked; None if the request asks for none."""
        request, text = self.request, ""
        if token is None:
            self.finish_reason = "length"
            return Piece(self.number, text, None, self.finish_reason)
        self.reply.append(token)
        self._ids.append(token)
        if request.top is not None and self.logits is not None:
            self.scores += _scores(self.logits[None], [token], request.top)
        if token in self._end_tokens:
            self.finish_reason = "eos"
        else:
            text = self._detokenizer.push(token)
            self.finish_reason = "length" if len(self.reply) == request.max_new_tokens else None
        text += self._detokenizer.flush() if self.finish_reason else ""
        self.finish_reason = "stop" if self._detokenizer.has_stopped else self.finish_reason
        if not self.finish_reason:
            self.reading.add_causal([token], self._chunk_size)
        return Piece(self.number, text, token, self.finish_reason, self.sources() if self.finish_reason else ())

    def sources(self) -> tuple[Citation, ...]:
        transcript = self.reading.row.transcript
        return (
            cite(self._tokenizer, transcript.ids, transcript.sources, self.request.given)
            if transcript and transcript.sources
            else ()
        )

    def _score(self, logits: Tensor) -> None:
        if tokens := self.request.scored[len(self.scores) : len(self.scores) + len(logits)]:
            self.scores += _scores(logits[: len(tokens)], tokens, self.request.top or 0)


def _scores(logits: Tensor, tokens: Sequence[int], top: int) -> list[TokenScore]:
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(1, to_device(tokens, logits.device)[:, None])[:, 0].tolist()
    values, ids = (x.tolist() for x in logprobs.topk(min(top, logprobs.shape[-1]))) if top else [[()] * len(tokens)] * 2
    return [TokenScore(token, chosen[i], tuple(zip(ids[i], values[i], strict=True))) for i, token in enumerate(tokens)]
