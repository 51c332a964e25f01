"""Retrieve: the model sees a fresh, short prompt of the passages that a search finds. That prompt is a view."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ...attention.scheduler import in_chunks
from ...attention.steps import closing_length, prompt_steps
from ...search.heads import BLOCK_SIZE
from ...search.reading import Reader
from ...search.selection import union
from ...settings.limits import TEXT_BYTES, max_kv_heads
from ...view.frame import Frame, Sizes, frame_of
from ...view.passages import Means, Search, Selection
from ...view.prompt import Prompt
from ...view.turns import Markup
from ..context_manager import ContextManager, View
from ..driver import Script
from ..indexing import Indexing
from ..reading import Reading, Tokens
from ..way import Way
from .lookup import Lookup


@dataclass(frozen=True)
class Retrieve(Way):
    """It stores no blocks. Its index has the text's words and, if it `reads_all`, a few heads' keys for all of them.

    Otherwise the text is skimmed: the heads read only what a request's words lead to.
    """

    reads_all: bool = False
    warning: str | None = None

    stores_text: ClassVar[bool] = False
    searches: ClassVar[bool] = True

    def read_prompt(self, row: ContextManager, prompt: Tokens, reading: Reading) -> Script:
        if reading.wants_outputs and not self.stores_text:  # Each token must then be read in some view.
            row.asked = row.asked or row.num_tokens
            yield from row.read_on(prompt[:-1], reading)
            prompt = prompt[-1:]
        row.add_prompt(prompt)
        yield from self._open_view(row, prompt.numbers, reading, tells=True)

    def read_background(self, row: ContextManager, text: Tokens, reading: Reading) -> Script:
        row.add_prompt(text)
        yield from self._catch_up(row, row.num_tokens - self._left_unread, 0, text.numbers, reading)

    def room(self, row: ContextManager) -> int:
        return min(row.view.until - row.num_tokens, self._left(row)) if row.view else 0

    def make_room(self, row: ContextManager, here: Tokens, reading: Reading) -> Script:
        return self._open_view(row, here.numbers, reading)

    def _open_view(self, row: ContextManager, given: range, reading: Reading, tells: bool = False) -> Script:
        earlier = row.view
        row.view = None
        reply_room = self._later_room if earlier else self._first_room
        prompt, frame = self._frame(row, reply_room, reading)
        yield from self._catch_up(row, frame.end.start, min(frame.ranges[0].stop, frame.end.start), given, reading)
        if tells and reading.before_request:
            reading.before_request(row.num_tokens)
        search = self._search(row, prompt, frame, earlier, reading)
        yield from Indexing(row, reading.finder).samples(search.ranking.shortlist)
        found = search.select(reply_room, row.index.samples)
        if lookup := self._in_place_of_a_view(search, found):
            yield from lookup.read_request(row, given, reading)
        else:
            blocks = self._blocks_beside(search, found)
            yield from self._read(row, prompt, frame, found, blocks, reply_room, given, reading)

    def _in_place_of_a_view(self, search: Search, found: Selection) -> Lookup | None:
        return None

    def _blocks_beside(self, search: Search, found: Selection) -> int:
        """The stored blocks that a token of this view takes."""
        return 0

    def _frame(self, row: ContextManager, reply_room: int, reading: Reading) -> tuple[Prompt, Frame]:
        """The part of a view that does not depend on what is asked."""
        config = self.config
        headroom = reply_room - config.block_size
        pinned = int(config.pinned_share * config.budget)
        sizes = Sizes(self._view_size - headroom, config.budget - headroom, pinned, self._end_size, self.stores_text)
        for markup in (reading.finder.markup, Markup()):  # The budget may be too small even for a template's markers.
            prompt = Prompt(row.text().ids, markup, reading.finder.spell)
            frame = frame_of(prompt, row.asked or row.num_tokens, sizes)
            if prompt.turns.size(frame.ranges) <= frame.size:
                break
        row.note_instructions(frame.needed)
        return prompt, frame

    def _catch_up(self, row: ContextManager, stop: int, opening: int, given: range, reading: Reading) -> Script:
        """Make the tokens before `stop` ready to be searched. The body keeps only the `opening`."""
        row.body = row.body.head(opening or self.config.exact_up_to)
        yield from row.store_text(opening, range(0), reading)
        indexing = Indexing(row, reading.finder)
        yield from indexing.words(stop // BLOCK_SIZE, given, counts=not self.reads_all)
        yield from indexing.heads(for_keys=True)
        if self.reads_all:
            yield from indexing.keys(stop // BLOCK_SIZE, given)

    def _search(
        self, row: ContextManager, prompt: Prompt, frame: Frame, earlier: View | None, reading: Reading
    ) -> Search:
        standing = earlier.queries[0] if earlier and earlier.queries and row.asked else ()
        index = row.index.head(frame.end.start // BLOCK_SIZE)  # It may go further, for an earlier prompt.
        means = Means(reading.finder.probe, self._reader(reading), self.config.search)
        return Search(prompt, frame, index, means, standing)

    def _read(
        self,
        row: ContextManager,
        prompt: Prompt,
        frame: Frame,
        found: Selection,
        blocks: int,
        reply_room: int,
        given: range,
        reading: Reading,
    ) -> Script:
        config = self.config
        ids = prompt.turns.joined(found.seen)
        # The body has read the text's start just as the view would, but the view must read its end for itself.
        own_end = max(closing_length(config), len(frame.end))
        cache = row.body.head(max(min(found.seen[0].stop, row.body.exact_until, len(ids) - own_end), 0))
        # Long instructions take the place of blocks.
        if blocks := min(blocks, (config.budget - reply_room - frame.size) // config.block_size + 1):
            cache.borrow_blocks(row.body, frame.end.start, blocks)
        row.view = View(cache, row.num_tokens + reply_room, found.seen, frame.ranges, found.queries)
        row.found = union([*row.found, *found.sources])
        own = given[-len(frame.end) :]
        steps = prompt_steps(len(ids) - cache.num_tokens, config)
        yield from in_chunks(cache, steps, ids[cache.num_tokens : len(ids) - len(own)], own, reading.chunk_size)

    @property
    def in_words(self) -> str:
        if self.stores_text:
            return super().in_words
        return f"with memory={self.config.memory}, from the passages that a search finds"

    def describe(self, row: ContextManager) -> str:
        if not self.stores_text:
            return self.config.memory
        return "view and lookup" if row.view else "lookup"

    def in_sight(self, row: ContextManager) -> int:
        if not row.view:
            return super().in_sight(row)
        cache = row.view.cache
        return min(cache.num_tokens + cache.borrowed * self.config.block_size, row.num_tokens - 1)

    def num_read(self, row: ContextManager) -> int:
        index = row.index
        blocks = index.keys.num_blocks if self.reads_all and index.keys.heads else index.num_blocks
        return max(row.body.num_tokens, blocks * BLOCK_SIZE)

    def nearest_stop(self, row: ContextManager, length: int) -> int:
        """Its body is short, and is soon read again."""
        return length

    @property
    def spare_tokens(self) -> int:
        return self._view_size

    def index_bytes(self, head_dim: int) -> int:
        """With as many heads as calibration may choose."""
        return TEXT_BYTES + (max_kv_heads(head_dim) * (head_dim + 2) if self.reads_all else 0)

    @property
    def notice(self) -> str | None:
        return self.warning

    @property
    def most_blocks(self) -> int:
        """That a token of a view may take."""
        return 0

    def _reader(self, reading: Reading) -> Reader | None:
        return reading.finder

    @property
    def _view_size(self) -> int:
        """With the room for a reply."""
        return self._passages_size + self.config.n_init + self.config.n_local

    @property
    def _passages_size(self) -> int:
        return self.config.reread - self.config.reread % self.config.block_size

    @property
    def _end_size(self) -> int:
        """The most that a view has of a prompt's end."""
        return self.config.n_local // 2

    @property
    def _first_room(self) -> int:
        """For a reply. Most are short, so it is little."""
        return self.config.n_local // 8 + self.config.block_size

    @property
    def _later_room(self) -> int:
        """A long reply should not need a new view too often."""
        return self.config.n_local // 4 + self.config.block_size

    @property
    def _left_unread(self) -> int:
        """Of a background text. With its last token read, the row would count as done before its index is."""
        return 1


@dataclass(frozen=True)
class RetrieveBeforeLookup(Retrieve):
    """The text is stored too, and a view's tokens take its blocks. A long reply goes on by the `lookup`, if any.

    Past its trained window, a model has never had to choose among so many keys, and a search narrows them down. The
    view is short, since lookups reach the rest, and all that it holds can distract.

    Within that window the view `is_optional`. It wins a fact that the model would waver over, and loses a little of
    what needs the whole text. So it is used only if it holds all that the request points to.
    """

    lookup: Lookup | None = None
    is_optional: bool = False

    stores_text: ClassVar[bool] = True

    def room(self, row: ContextManager) -> int:
        if row.view:
            return super().room(row)
        return self._left(row) if row.tail or not row.asked else 0

    def make_room(self, row: ContextManager, here: Tokens, reading: Reading) -> Script:
        is_reply_short = row.num_tokens < row.asked + self._first_room
        if not self.lookup or (row.asked in self.lengths and is_reply_short and not row.view):
            yield from super().make_room(row, here, reading)
            return
        drawn = row.view.cache.drawn if row.view else None
        row.view = None
        yield from self.lookup.make_room(row, here, reading)
        if drawn is not None:
            row.cache.count_as_drawn(drawn)

    def _in_place_of_a_view(self, search: Search, found: Selection) -> Lookup | None:
        return self.lookup if self.is_optional and not search.is_settled_by(found) else None

    def _blocks_beside(self, search: Search, found: Selection) -> int:
        """Each head fills its places whether or not a block helps, so many draw a reply away from passages that answer.

        Any other request, such as for a list, may need all that lookups can reach.
        """
        few = max(self.config.topk // 8, 1)
        return min(few, self.most_blocks) if search.is_answered_by(found) else self.most_blocks

    def _catch_up(self, row: ContextManager, stop: int, opening: int, given: range, reading: Reading) -> Script:
        yield from row.store_text(stop, given, reading)
        indexing = Indexing(row, reading.finder)
        yield from indexing.words(stop // BLOCK_SIZE, given, counts=True)
        yield from indexing.heads(for_keys=False)

    def num_read(self, row: ContextManager) -> int:
        return row.body.num_tokens

    def nearest_stop(self, row: ContextManager, length: int) -> int:
        return Way.nearest_stop(self, row, length)

    @property
    def spare_tokens(self) -> int:
        return self._view_size + (self.lookup.spare_tokens if self.lookup else 0)

    @property
    def most_blocks(self) -> int:
        return self.config.topk - self.config.reread // self.config.block_size

    def _reader(self, reading: Reading) -> Reader | None:
        """Beside each token's lookup, the heads add nothing to the words."""
        return None

    @property
    def _view_size(self) -> int:
        return self._passages_size + self.config.n_local * 3 // 8

    @property
    def _end_size(self) -> int:
        return self.config.n_local // 8

    @property
    def _left_unread(self) -> int:
        return self.config.closing if self.lookup else 1
