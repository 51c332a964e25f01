"""One row of a batch: all that it remembers, and the steps by which it reads."""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..attention.kv_cache import KVCache
from ..attention.scheduler import in_chunks
from ..attention.steps import body_steps, even_steps
from ..attention.store import Store
from ..lookup.base import Role
from ..search.heads import BLOCK_SIZE, HeadKeys
from ..search.index import TextIndex
from ..search.selection import Source
from ..view.frame import instructions_of
from ..view.prompt import Prompt
from .body import Body, Text
from .driver import Script
from .ids import Ids
from .pieces import PieceReading
from .reading import Reading, Tokens
from .sources import drawn_on
from .stats import CacheStats
from .way import Ways

logger = logging.getLogger("inf_llm")


@dataclass(frozen=True)
class View:
    """A short prompt that stands for a long row, until the row has `until` tokens.

    `pinned` are the ranges of the row's tokens that it keeps whatever is asked, and `queries` those that were
    searched for. It is made of the ranges `seen`, and of all tokens since.
    """

    cache: KVCache
    until: int
    seen: Sequence[range]
    pinned: Sequence[range]
    queries: Sequence[Sequence[range]]


class ContextManager:
    """One row's memory. Its length decides its `way` of reading, and the way decides which cache reads a token.

    - The `body` holds the text. While the row is read exactly, it has nothing else.
    - The `tail` is a fork of the body. It reads the prompt's end and the reply, which look up the body's blocks.
    - A `view` is a fresh, short prompt of the passages that were `found` in the `index`.

    The first `asked` tokens are the last prompt. Its methods that return a Script yield the passes that they need.
    """

    __slots__ = ("__dict__", "__weakref__", "_layer")

    def __init__(self, store: Store, ways: Ways) -> None:
        self.store = store
        self.ways = ways
        self.way = ways.at(0)
        self.ids = Ids() if ways.with_ids else None
        self.body = Body(store)
        self.tail: KVCache | None = None
        self.view: View | None = None
        self.index = TextIndex()
        self.asked = 0
        self.found: tuple[Source, ...] = ()
        self.instructions_cut = False
        self._layer: int | None = None

    def look_up(self, start: int, given: range, reading: Reading) -> Script:
        """The method: store the text before `start`, and let each later token attend to the blocks that it needs.

        The text looks nothing up, so its keys never depend on what is asked. In each layer, a token of the tail
        scores the stored blocks and attends to the sinks, its top-k blocks and the window: see lookup/mass.py.
        """
        yield from self.store_text(start, given, reading)
        self.tail = self.body.head(start)
        self._pin_instructions(self.tail, reading)
        yield from self._read_request(self.tail, given, reading)

    def store_text(self, stop: int, given: range, reading: Reading) -> Script:
        """Bring the body up to `stop`: exactly if that fits, and else as pieces, where the model allows."""
        config = self.store.config
        if config.fits(stop):
            self.body.keep_exact(config.exact_up_to)
        start = self.body.num_tokens
        if start >= stop:
            return
        text = self.text(given)
        if self.store.reads_pieces and not config.fits(stop):
            yield from PieceReading(self.body, text, reading).up_to(stop)
        else:
            yield from in_chunks(
                self.body, body_steps(start, stop, config), *text.split(start, stop), reading.chunk_size
            )

    def _pin_instructions(self, tail: KVCache, reading: Reading) -> None:
        config = self.way.config
        prompt = Prompt(self.text().ids[: self.asked], reading.finder.markup, reading.finder.spell)
        instructions = instructions_of(prompt, self.asked, int(config.pinned_share * config.budget))
        are_all_pinned = tail.pin(instructions.ranges)
        self.note_instructions(instructions.needed if instructions.is_cut or not are_all_pinned else 0)

    def _read_request(self, tail: KVCache, given: range, reading: Reading) -> Script:
        """The rest of the prompt, and as much of the reply as there is."""
        start = tail.num_tokens
        asking = max(self.asked - start, 0)
        steps = even_steps(asking, Role.QUESTION, self.way.config)
        steps += even_steps(self.num_tokens - start - asking, Role.CAUSAL, self.way.config)
        yield from in_chunks(tail, steps, *self.text(given).split(start, self.num_tokens), reading.chunk_size)

    def read_prompt(self, prompt: Tokens, reading: Reading, is_background: bool = False) -> Script:
        """If it `is_background`, it asks nothing, and a later prompt will ask about it."""
        way = self.ways.at(self.num_tokens + len(prompt), bool(self.ids))
        if is_background:
            yield from way.read_background(self, prompt, reading)
        elif len(prompt) == 1:
            yield from self.read_on(prompt, reading)
        else:
            yield from way.read_prompt(self, prompt, reading)

    def read_on(self, tokens: Tokens, reading: Reading) -> Script:
        """As in decoding and scoring, where no token influences what an earlier one sees."""
        while tokens:
            if self.way.room(self) <= 0:
                self.choose_way(self.num_tokens + 1)
                yield from self.way.make_room(self, tokens[:0], reading)
            elif self.cache is self.body:
                yield from self.catch_up(reading)
            count = min(len(tokens), self.way.room(self))
            self.choose_way(self.num_tokens + count)
            if self.ids:
                self.ids.extend(tokens.ids[:count])
            steps = even_steps(count, Role.CAUSAL, self.way.config)
            yield from in_chunks(self.cache, steps, (), tokens.numbers[:count], reading.chunk_size)
            tokens = tokens[count:]

    def catch_up(self, reading: Reading) -> Script:
        """Let the body read all tokens that the row has."""
        if self.ids:
            yield from self.store_text(self.num_tokens, range(0), reading)

    def forget_ids(self, reading: Reading) -> Script:
        """Embeddings are to follow. They cannot be read again, so from here on the body reads everything."""
        yield from self.catch_up(reading)
        self.end_prompt()
        self.ids = None
        self.choose_way(self.num_tokens)

    def add_prompt(self, prompt: Tokens) -> None:
        """Before it is read."""
        self.choose_way(self.num_tokens + len(prompt))
        if self.ids:
            self.ids.extend(prompt.ids)
            self.end_prompt()

    def end_prompt(self) -> None:
        """All that it has is now its prompt, for which nothing has been looked up yet."""
        self.asked = self.num_tokens
        self.tail = None
        self.view = None
        self.found = ()
        self.instructions_cut = False

    def choose_way(self, length: int) -> None:
        """For a row this long. The way then reads what it lacks."""
        way = self.ways.at(length, bool(self.ids))
        if way.config is not self.way.config:
            if way.notice and way.lengths.start > self.way.lengths.start:
                logger.warning(way.notice, f"{length:,}")
            self.tail = None
            self.view = None
            self.index = self.index.with_keys(HeadKeys())
        self.way = way

    def note_instructions(self, needed: int) -> None:
        """If they were cut, they `needed` so many tokens. Each such prompt gets one warning."""
        config = self.store.config
        if needed and config.pinned_share and not self.instructions_cut:
            logger.warning(
                f"the instructions of this prompt have {needed:,} tokens, and not all of them stay in sight; "
                f"they need at least budget={math.ceil(needed / config.pinned_share)}, or a larger pinned_share"
            )
        self.instructions_cut |= needed > 0

    def text(self, given: range = range(0)) -> Text:
        assert self.ids
        return Text(self.ids.all(), given)

    @property
    def num_tokens(self) -> int:
        return self.ids.length if self.ids else self.body.num_tokens

    @property
    def cache(self) -> KVCache:
        """The one that read the latest token."""
        return self.view.cache if self.view else self.tail or self.body

    @property
    def caches(self) -> Sequence[KVCache]:
        """Those that hold its pages. A tail has the body's."""
        caches = [self.body, self.view.cache] if self.view else [self.cache]
        return [*caches, self.body.piece.reader] if self.body.piece else caches

    @property
    def sources(self) -> tuple[Source, ...]:
        """By the model's attention where its tokens look up blocks, and else the passages that it was shown."""
        drawn = self.cache.drawn
        if drawn is None:
            return self.found
        in_view = self.found if self.view else ()
        return drawn_on(drawn, self.asked or self.num_tokens, in_view, self.store.config)

    @property
    def read_by(self) -> str:
        """How its latest token was read, in a word or two."""
        return self.way.describe(self)

    @property
    def share_in_view(self) -> float:
        """Of the row's tokens, about how many the latest one could see."""
        return 1.0 if self.way.is_exact else self.way.in_sight(self) / self.num_tokens

    def in_layer(self, number: int) -> ContextManager:
        """This same row, whose sizes are then those of one layer."""
        same = copy.copy(self)
        same.__dict__ = self.__dict__
        same._layer = number
        return same

    @property
    def num_blocks(self) -> int:
        """Stored outside the window."""
        config = self.store.config if self._layer is None else self.body.state_of(self._layer).table.pool.config
        return config.blocks_at(self.num_tokens) if config.topk else 0

    @property
    def num_retrieved(self) -> int:
        """Blocks that the latest step attended to."""
        states = self.cache.paged if self._layer is None else [self.cache.state_of(self._layer)]
        return max(state.num_retrieved for state in states)

    @property
    def nbytes(self) -> int:
        """Pages that it shares with its forks count in full."""
        if self._layer is not None:
            return sum(cache.state_of(self._layer).layer_bytes(self._layer) for cache in self.caches)
        return sum(cache.nbytes for cache in self.caches) + self.index.nbytes + (4 * self.ids.length if self.ids else 0)

    def stats(self) -> CacheStats:
        return CacheStats(
            tokens=self.num_tokens,
            blocks_stored=self.num_blocks,
            blocks_retrieved=self.num_retrieved,
            bytes=self.nbytes,
            sources=self.sources,
            instructions_cut=self.instructions_cut,
            tokens_reused=min(self.body.tokens_reused, self.num_tokens),
        )

    def fork(self) -> ContextManager:
        """An independent copy, which shares the pages."""
        twin = copy.copy(self)
        twin.body = self.body.fork()
        twin.ids = self.ids and self.ids.fork()
        twin.tail = self.tail and self.tail.fork()
        twin.view = self.view and replace(self.view, cache=self.view.cache.fork())
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> ContextManager:
        return self.fork()

    def nearest_stop(self, length: int) -> int:
        return self.way.nearest_stop(self, length)

    def can_truncate(self, length: int) -> bool:
        """False where the state at `length` is gone."""
        return 0 <= length <= self.num_tokens and self.nearest_stop(length) == length

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens, in all layers."""
        if not self.can_truncate(length):
            raise ValueError(f"cannot truncate these {self.num_tokens} tokens to {length}; read them again instead")
        if length == self.num_tokens:
            return
        self.body = self.body.head(length)
        self.index = self.index.head(length // BLOCK_SIZE)
        tail = self.tail
        is_in_reply = tail and self.asked <= length <= tail.num_tokens and tail.can_truncate(length)
        self.tail = tail.head(length) if tail and is_in_reply else None
        self.view = None
        self.asked = min(self.asked, length)
        self.found = ()
        if self.ids:
            self.ids.truncate(length)
        self.choose_way(length)

    def head(self, length: int) -> ContextManager:
        """A fork with the first `length` tokens; fewer, or none, if the state at that point is gone."""
        twin = self.fork()
        twin.truncate(self.nearest_stop(length))
        return twin
