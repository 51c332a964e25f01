"""Decides which of a row's caches reads its next tokens. Only these scripts change what a row has read."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..attention.scheduler import in_chunks
from ..attention.steps import body_steps, closing_start, even_steps, prompt_steps
from ..config import AttentionConfig
from ..lookup.base import Role
from ..pieces.store import Reuse
from ..view.frame import instructions_of
from ..view.prompt import Prompt
from .body import Body
from .driver import Script
from .finder import Finder
from .history import History
from .view import Views, first_view_room

Tokens = Sequence[int] | Tensor
Listener = Callable[[History], None]


@dataclass(frozen=True)
class Scripts:
    """The ways to give a row more tokens. With no `finder`, the body reads them all.

    Of a prompt, the caller gets the output for the last token, or for each if it `wants_outputs`.
    """

    history: History
    finder: Finder | None
    chunk_size: int
    reuse: Reuse | None = None
    wants_outputs: bool = False

    def prompt(self, ids: Tokens, given: range, on_body: Listener | None = None) -> Script:
        """Its end looks up what it needs.

        `on_body` is given the row as it is before the prompt's end: the point from which to ask something else.
        """
        history = self.history
        if len(ids) == 1:
            yield from self.causal(ids, given)
            return
        length = history.num_tokens + len(ids)
        has_view = self._has_view(length)
        if has_view and self.wants_outputs and not self._config_at(length).retrieves:
            # Each token must be in some view.
            history.asked = history.asked or history.num_tokens
            yield from self.causal(ids[:-1], given[:-1])
            history.add_prompt(ids[-1:])
            yield from self._views.new(given[-1:], on_body)
        elif has_view:
            history.add_prompt(ids)
            yield from self._views.new(given, on_body)
        elif self._has_tails:
            history.add_prompt(ids)
            yield from self._prompt_with_tail(given, on_body)
        else:
            yield from self._prompt_in_body(ids, given, on_body)

    def background(self, ids: Tokens, given: range) -> Script:
        """Text that a later prompt will ask about. It looks nothing up, and may give no outputs."""
        length = self.history.num_tokens + len(ids)
        if self._has_view(length):
            self.history.add_prompt(ids)
            # With its last token read the row would count as done, before its index is.
            yield from self._views.prepare(length - (self._config.closing if self._has_tails else 1), 0, given)
        elif self._has_tails:
            self.history.add_prompt(ids)
            yield from self._body.read_up_to(min(closing_start(length, self._config), length), given)
        else:
            yield from self._prompt_in_body(ids, given, None)

    def causal(self, ids: Tokens, given: range) -> Script:
        """No token influences what an earlier one sees."""
        history = self.history
        while given:
            if self._room() <= 0:
                yield from self._make_room(range(given.start, given.start))
            elif history.cache is history.body:
                yield from self._body.catch_up()
            count = min(len(given), self._room())
            if history.ids:
                history.ids.extend(ids[:count])
            steps = even_steps(count, Role.CAUSAL, self._config)
            yield from in_chunks(history.cache, steps, (), given[:count], self.chunk_size)
            ids, given = ids[count:], given[count:]

    def embeddings_follow(self) -> Script:
        """They cannot be read again, so from here on the body reads everything."""
        yield from self._body.catch_up()
        self.history.end_prompt()
        self.history.ids = None
        self.history.fit_depth(self.history.num_tokens)

    def _has_view(self, length: int) -> bool:
        return bool(self.finder and self.history.ids) and self._config_at(length).has_view(length)

    def _config_at(self, length: int) -> AttentionConfig:
        return self.history.store.depths.at(length)[0]

    @property
    def _has_tails(self) -> bool:
        return bool(self.finder and self.history.ids) and self._config.looks_per_token

    def _room(self) -> int:
        """How many causal tokens the row's latest cache can still read."""
        history, config = self.history, self._config
        if not (self.finder and history.ids):
            return sys.maxsize
        if history.view:
            return min(history.view.until, history.config_ends) - history.num_tokens
        # Text that is only scored asks nothing, and the body reads it where there are blocks to look up.
        if history.tail or (config.retrieves and not history.asked):
            return history.config_ends - history.num_tokens
        return min(config.exact_up_to, history.config_ends) - history.num_tokens

    def _make_room(self, here: range) -> Script:
        """Where tokens look for themselves, a view serves only the start of a reply."""
        history = self.history
        history.fit_depth(history.num_tokens)
        is_reply_short = history.num_tokens < history.asked + first_view_room(self._config)
        if not self._has_tails or (self._has_view(history.asked) and is_reply_short and not history.view):
            yield from self._views.new(here)
            return
        drawn = history.view.cache.drawn if history.view else None
        history.view = None
        # A body that has scored the prompt has looked up blocks for it already.
        is_read = history.body.num_tokens == history.num_tokens
        yield from self._open_tail(history.num_tokens if is_read else closing_start(history.asked, self._config), here)
        if drawn is not None:
            history.cache.count_as_drawn(drawn)

    def _prompt_with_tail(self, given: range, on_body: Listener | None) -> Script:
        history = self.history
        start = closing_start(history.asked, self._config)
        before_the_end = history.asked - self._config.closing
        if on_body and history.body.num_tokens < before_the_end:
            yield from self._body.read_up_to(before_the_end, given)
            on_body(history.head(before_the_end))
        if start < history.asked:
            yield from self._open_tail(start, given)
        else:
            yield from self._body.read_up_to(history.asked, given)

    def _open_tail(self, start: int, given: range) -> Script:
        """A fork of the body reads from `start` on. The `given` tokens are the row's last."""
        history, config = self.history, self._config
        assert self.finder
        if history.body.num_tokens > start:
            history.body = history.body.head(start)
        yield from self._body.read_up_to(start, given)
        ids = self._body.ids
        prompt = Prompt(ids[: history.asked], self.finder.markup, self.finder.spell)
        instructions = instructions_of(prompt, history.asked, int(config.pinned_share * config.budget))
        history.tail = history.body.fork()
        are_all_pinned = history.tail.pin(instructions.ranges)
        history.note_instructions(instructions.needed if instructions.is_cut or not are_all_pinned else 0)

        asking = max(history.asked - start, 0)
        steps = even_steps(asking, Role.QUESTION, config)
        steps += even_steps(history.num_tokens - start - asking, Role.CAUSAL, config)
        first_given = history.num_tokens - len(given)
        own = given[max(start - first_given, 0) :]
        yield from in_chunks(history.tail, steps, ids[start:first_given], own, self.chunk_size)

    def _prompt_in_body(self, ids: Tokens, given: range, on_body: Listener | None) -> Script:
        history, config = self.history, self._config
        yield from self._body.catch_up()
        start, stop = history.num_tokens, history.num_tokens + len(ids)
        if history.ids:
            history.add_prompt(ids)
        steps = prompt_steps(len(ids), config)
        if config.looks_per_token:
            edge = min(max(closing_start(stop, config), start), stop)
            steps = body_steps(start, edge, config) + even_steps(stop - edge, Role.QUESTION, config)
        bulk = [step for step in steps if step.role is Role.BULK] if on_body else []
        size = sum(step.size for step in bulk)
        yield from in_chunks(history.body, bulk, (), given[:size], self.chunk_size)
        if on_body and bulk:
            on_body(history.head(history.body.num_tokens))
        yield from in_chunks(history.body, steps[len(bulk) :], (), given[size:], self.chunk_size)

    @property
    def _config(self) -> AttentionConfig:
        return self.history.config

    @property
    def _body(self) -> Body:
        return Body(self.history, self.finder, self.chunk_size, self.reuse, self.wants_outputs)

    @property
    def _views(self) -> Views:
        assert self.finder
        return Views(self.history, self.finder, self._body)
