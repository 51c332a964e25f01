"""A chat whose cache carries over, so that a turn costs only its new tokens."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...chat_format.messages import Message, given_texts
from ...chat_format.prompts import common_start, encode_rendered, render_shielded
from ...display.progress import Progress
from ...generation.context import Context
from ...generation.pickers import Picker, greedy
from ...generation.request import Piece, Request, require_sound
from ...generation.row import Row
from ...generation.running_batch import RunningBatch
from ...hf.patching.runner import Runner
from ...hf.text.chat_template import Arguments, require_chat_template
from ...hf.text.tokens import marker_tokens
from ...sources.attribution import Exchange
from ...sources.citations import Citation

Pieces = Generator[Piece, None, None]


class _CutReply(NamedTuple):
    asked: Context
    context: Context
    tokens: list[int]


class Conversation:
    """After each turn, `context` holds exactly the ids of `messages` in the chat template."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        chunk_size: int,
        arguments: Arguments | None = None,
    ) -> None:
        require_chat_template(tokenizer)
        self.runner = Runner(model)
        self.tokens_read = self.tokens_generated = 0  # In the latest turn.
        self.sources: tuple[Citation, ...] = ()
        self.share_seen = 1.0  # Of the conversation, by the last reply.
        self._tokenizer = tokenizer
        self._chunk_size = chunk_size
        self._arguments = arguments
        self._encoded: tuple[str, list[int]] = "", []
        self.restart([])

    @property
    def is_cut(self) -> bool:
        """Whether the last reply met the limit of tokens, and can `go_on`."""
        return self._cut is not None

    def restart(self, messages: Sequence[Message], context: Context | None = None) -> None:
        self.messages = list(messages)
        self.context = Context(self.runner.new_row()) if context is None else context
        self._before: Context | None = None  # The last turn. Not every cache can be truncated to there.
        self._cut: _CutReply | None = None
        self.exchange = Exchange((), ())  # Of the last reply.

    def reply(
        self,
        text: str,
        max_new_tokens: int,
        picker: Picker = greedy,
        progress: Progress | None = None,
        shown: str | None = None,
        known: Sequence[Context] = (),
    ) -> Pieces:
        """Yields the reply's pieces, and an empty one after each chunk that it reads, so that the caller may close it.

        Closed during the reply, it keeps what was said so far. Closed before, or after an error, it changes nothing.
        For this reply alone, the model is `shown` other text in the message's place, which a `known` one may begin.
        """
        messages = [*self.messages, {"role": "user", "content": text}]
        before = self.context
        asking = [*self.messages, {"role": "user", "content": text if shown is None else shown}]
        batch, row = self._start_reading(self._encode(asking, reply=True), [before, *known])
        total = row.unread
        while batch.rows:
            list(require_sound(batch.read()))
            if progress:
                progress(total - row.unread, total)
            yield Piece(0, "", None)
        messages.append({"role": "assistant", "content": ""})
        asked = row.context()
        yield from self._answer(messages, _CutReply(asked, asked, []), max_new_tokens, picker)
        self.tokens_read = self.tokens_read + total
        self._before = before

    def add_turn(self, text: str, reply: str) -> None:
        """With a reply that is not the model's. The next turn reads it."""
        before = self.context
        self.restart(
            [*self.messages, {"role": "user", "content": text}, {"role": "assistant", "content": reply}], before
        )
        self._before = before
        self.tokens_read = self.tokens_generated = 0

    def go_on(self, max_new_tokens: int, picker: Picker = greedy) -> Pieces:
        if self._cut is None:
            raise ValueError("the last reply was not cut short, so there is nothing to continue")
        return self._answer(self.messages, self._cut, max_new_tokens, picker)

    def undo(self) -> None:
        """Take back the last message and its reply."""
        messages = self.messages[:-2]
        ids = self._encode(messages, reply=False) if any(message["role"] == "user" for message in messages) else []
        self.restart(messages, self._before or self.context.head(common_start(self.context.tokens, ids)))

    def _answer(self, messages: Sequence[Message], so_far: _CutReply, max_new_tokens: int, picker: Picker) -> Pieces:
        """Adds to the last of the messages."""
        batch = RunningBatch(self.runner, self._tokenizer, self._chunk_size, so_far.context)
        request = Request.to_reply(so_far.tokens[-1:], max_new_tokens, given_texts(messages[:-1]))
        (row,) = batch.add([replace(request, said=so_far.tokens, picker=picker)])
        text = "".join(parts.text for parts in row.said)
        reasoning = "".join(parts.reasoning for parts in row.said)
        # A reply that was cut gave up what it had held back. That comes again, and is not shown twice.
        shown = len(messages[-1]["content"])
        reasoned = len(messages[-1].get("reasoning_content", ""))
        with suppress(GeneratorExit):
            for piece in require_sound(batch.run()):
                text += piece.text
                reasoning += piece.reasoning
                yield replace(piece, text=text[shown:], reasoning=reasoning[reasoned:])
                shown = max(shown, len(text))
                reasoned = max(reasoned, len(reasoning))
        reply = {"role": "assistant", "content": text} | ({"reasoning_content": reasoning} if reasoning else {})
        self._keep([*messages[:-1], reply], row, so_far)

    def _keep(self, messages: list[Message], row: Row, so_far: _CutReply) -> None:
        """The template, or tokenizing the reply afresh, may give other ids than those that the `row` generated."""
        generated = row.context()
        known = [generated, so_far.asked, self.context]
        batch, last = self._start_reading(self._encode(messages, reply=False), known, is_background=True)
        self.tokens_read = last.unread
        self.tokens_generated = len(row.reply)
        list(batch.run())
        self.messages = messages
        self.context = last.context()
        self.sources = row.sources()
        self.exchange = row.exchange()
        self.share_seen = row.history.share_in_view
        self._cut = None
        if row.finish_reason == "length":
            self._cut = _CutReply(so_far.asked, generated, so_far.tokens + row.reply)

    def _encode(self, messages: Sequence[Message], reply: bool) -> list[int]:
        """Tokenizes only from the last marker that the text shares with the one before. No token spans a marker."""
        text = render_shielded(self._tokenizer, messages, reply, self._arguments)
        old_text, old_ids = self._encoded
        shared = len(old_text) if text.startswith(old_text) else common_start(text, old_text)
        markers = marker_tokens(self._tokenizer)
        at, marker = max(((old_text.rfind(marker, 0, shared), marker) for marker in markers), default=(-1, ""))
        rest = encode_rendered(self._tokenizer, old_text[at:]) if at > 0 else []
        if rest[:1] == [markers.get(marker)] and old_ids[-len(rest) :] == rest:
            self._encoded = text, old_ids[: -len(rest)] + encode_rendered(self._tokenizer, text[at:])
        else:
            self._encoded = text, encode_rendered(self._tokenizer, text)
        return self._encoded[1]

    def _start_reading(
        self, ids: list[int], known: Sequence[Context], is_background: bool = False
    ) -> tuple[RunningBatch, Row]:
        context = max((each.start_for(ids) for each in known), key=len)
        batch = RunningBatch(self.runner, self._tokenizer, self._chunk_size, context)
        (row,) = batch.add([Request.to_read(ids, is_background).after(context)])
        return batch, row
