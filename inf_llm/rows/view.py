"""Decides when a row gets a new view, and has it read. Only these scripts change a row's search state."""

from __future__ import annotations

import logging
import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ..attention.scheduler import in_chunks
from ..attention.steps import body_steps, closing_length, even_steps, prompt_steps, view_steps
from ..config import AttentionConfig
from ..lookup.base import Role
from ..search.frame import Frame, Sizes, frame_of
from ..search.heads import BLOCK_SIZE
from ..search.passages import union
from ..search.prompt import Prompt
from ..search.query import Parts, by_nearness
from ..search.selection import Search
from ..search.turns import Markup
from .driver import Script
from .finder import Finder
from .history import History, View
from .indexing import Indexing

logger = logging.getLogger("inf_llm")

Tokens = Sequence[int] | Tensor


@dataclass(frozen=True)
class Scripts:
    """The ways to give a row more tokens. With no `finder`, the body reads them all."""

    history: History
    finder: Finder | None
    chunk_size: int

    @property
    def _config(self) -> AttentionConfig:
        return self.history.store.config

    def prompt(
        self, ids: Tokens, given: range, wanted: int = 1, on_body: Callable[[History], None] | None = None
    ) -> Script:
        """Its end decides what is retrieved. The caller gets outputs for at least its last `wanted` tokens.

        `on_body` is given the row as it is before the prompt's end: the point from which to ask something else.
        """
        if len(ids) == 1:
            yield from self.causal(ids, given)
        elif not self._needs_view(self.history.num_tokens + len(ids)):
            yield from self._prompt_in_body(ids, given, on_body)
        elif wanted > 1 and not self._config.retrieves:  # Only views read here, so each token must be in one.
            self.history.asked = self.history.asked or self.history.num_tokens
            yield from self.causal(ids[:-1], given[:-1])
            yield from self._prompt_in_view(ids[-1:], given[-1:], on_body)
        else:
            yield from self._prompt_in_view(ids, given, on_body)

    def background(self, ids: Tokens, given: range) -> Script:
        """Text that a later prompt will ask about. It gets no view, and may give no outputs."""
        if not self._needs_view(self.history.num_tokens + len(ids)):
            yield from self._prompt_in_body(ids, given, None)
            return
        self._begin_prompt(ids)
        # With its last token read the row would count as done, before its index is.
        yield from self._read_body(self.history.num_tokens - 1, 0, given)

    def causal(self, ids: Tokens, given: range) -> Script:
        """No token influences what an earlier one sees."""
        history = self.history
        while given:
            if self._room() <= 0:
                yield from self._new_view(range(given.start, given.start))
            elif not history.view:
                yield from self._catch_up()
            count = min(len(given), self._room())
            if history.ids:
                history.ids.extend(ids[:count])
            steps = even_steps(count, Role.CAUSAL, self._config)
            yield from in_chunks(history.cache, steps, (), given[:count], self.chunk_size)
            ids, given = ids[count:], given[count:]

    def embeddings_follow(self) -> Script:
        """They cannot be read again, so from here on the body reads everything."""
        yield from self._catch_up()
        self.history.ids = None
        self.history.view = None
        self.history.sources = ()

    def _needs_view(self, length: int) -> bool:
        return bool(self.finder and self.history.ids) and not self._config.fits(length)

    def _room(self) -> int:
        """How many causal tokens can be read before the row needs a new view."""
        history, config = self.history, self._config
        if history.view:
            return history.view.until - history.num_tokens
        # Text that is only scored asks nothing, and makes do with stored blocks where there are some.
        if not (self.finder and history.ids) or (config.retrieves and not history.asked):
            return 2**62
        return config.budget + config.block_size - history.num_tokens

    def _begin_prompt(self, ids: Tokens) -> None:
        if self.history.ids:
            self.history.ids.extend(ids)
            end_prompt(self.history)

    def _prompt_in_body(self, ids: Tokens, given: range, on_body: Callable[[History], None] | None) -> Script:
        history = self.history
        yield from self._catch_up()
        self._begin_prompt(ids)
        steps = prompt_steps(len(ids), self._config)
        bulk = [step for step in steps if step.role is Role.BULK] if on_body else []
        size = sum(step.size for step in bulk)
        yield from in_chunks(history.body, bulk, (), given[:size], self.chunk_size)
        if on_body and bulk:
            on_body(history.head(history.body.num_tokens))
        yield from in_chunks(history.body, steps[len(bulk) :], (), given[size:], self.chunk_size)

    def _prompt_in_view(self, ids: Tokens, given: range, on_body: Callable[[History], None] | None) -> Script:
        self._begin_prompt(ids)
        yield from self._new_view(given, on_body)

    def _new_view(self, given: range, on_body: Callable[[History], None] | None = None) -> Script:
        """The `given` tokens are the row's last."""
        history = self.history
        config = self._config
        finder = self.finder
        assert finder
        request = history.view.queries[0] if history.view and history.view.queries and history.asked else ()
        # Most replies are short, so the first view leaves little room for one. Later views should not come too often.
        headroom = config.n_local // (4 if history.view else 8)
        history.view = None
        prompt, frame = self._frame(headroom)
        yield from self._read_body(frame.end.start, min(frame.ranges[0].stop, frame.end.start), given)
        if on_body:
            on_body(history.fork())

        search = self._search(prompt, frame, request)
        heads = history.index.keys.heads
        yield from Indexing(history, finder).pieces(search.shortlist)
        idle = finder.idle_queries(heads) if heads else None
        found = search.select(headroom + config.block_size, idle, history.index.pieces)
        ids = prompt.turns.joined(found.seen)
        # The body has read the text's start just as the view would, but the view must read its end for itself.
        shared = min(found.seen[0].stop, len(ids) - closing_length(config), len(ids) - len(frame.end))
        cache = history.body.head(max(shared, 0))
        # Long instructions take the place of blocks.
        blocks = min(config.blocks_beside_view, (config.budget - headroom - frame.size) // config.block_size)
        if blocks:
            cache.borrow_blocks(history.body, frame.end.start, blocks)
        history.view = View(
            cache, history.num_tokens + headroom + config.block_size, found.seen, frame.ranges, found.queries
        )
        history.sources = union([*history.sources, *found.sources])
        own = given[-len(frame.end) :]
        steps = view_steps(len(ids) - cache.num_tokens, frame.end.start, config)
        yield from in_chunks(cache, steps, ids[cache.num_tokens : len(ids) - len(own)], own, self.chunk_size)

    def _search(self, prompt: Prompt, frame: Frame, request: Parts) -> Search:
        # The body may have been read further, for an earlier prompt.
        index = self.history.index.head(frame.end.start // BLOCK_SIZE)
        finder = self.finder
        heads = index.keys.heads
        probe = partial(finder.probe, heads=heads) if heads and finder else by_nearness
        return Search(prompt, frame, index, probe, request, self._config.search)

    def _frame(self, headroom: int) -> tuple[Prompt, Frame]:
        config = self._config
        finder = self.finder
        asked = self.history.asked or self.history.num_tokens
        assert finder
        sizes = Sizes(
            view=config.view_size - headroom,
            largest=config.budget - headroom,
            pinned=int(config.pinned_share * config.budget),
            end=config.n_local // 2,
        )
        prompt = Prompt(self._ids, finder.markup, finder.spell)
        frame = frame_of(prompt, asked, sizes)
        if prompt.turns.size(frame.ranges) > frame.size:  # The budget is too small even for the template's markers.
            prompt = Prompt(self._ids, Markup(), finder.spell)
            frame = frame_of(prompt, asked, sizes)
        elif frame.needed and config.pinned_share and not finder.has_warned:
            finder.has_warned = True
            logger.warning(
                f"the system message and the last user message have {frame.needed:,} tokens, more than the "
                f"{sizes.pinned:,} that stay in view whole, so their middle is left to the search; "
                f"budget={math.ceil(frame.needed / config.pinned_share)} would hold them, or raise pinned_share"
            )
        return prompt, frame

    def _read_body(self, stop: int, opening: int, given: range) -> Script:
        """Make the tokens before `stop` ready to be searched. Unless blocks are stored, only the `opening` is kept."""
        history, config = self.history, self._config
        if config.retrieves:
            yield from self._read_up_to(stop, given)
        elif opening:
            history.body = history.body.head(opening)
            yield from self._read_up_to(opening, range(0))
        assert self.finder
        indexing = Indexing(history, self.finder)
        yield from indexing.words(stop // BLOCK_SIZE, given)
        yield from indexing.keys(stop // BLOCK_SIZE, given)

    def _catch_up(self) -> Script:
        return self._read_up_to(self.history.num_tokens, range(0))

    def _read_up_to(self, stop: int, given: range) -> Script:
        """Into the body. The `given` tokens are the row's last."""
        body = self.history.body
        first_given = self.history.num_tokens - len(given)
        if body.num_tokens < stop:
            steps = body_steps(body.num_tokens, stop, self._config)
            lead = self._ids[body.num_tokens : min(first_given, stop)]
            yield from in_chunks(body, steps, lead, given[: max(stop - first_given, 0)], self.chunk_size)

    @property
    def _ids(self) -> array[int]:
        assert self.history.ids
        return self.history.ids.all()


def end_prompt(history: History) -> None:
    """All that the row has is now its prompt, for which nothing has been found yet."""
    history.asked = history.num_tokens
    history.view = None
    history.sources = ()
