"""Makes a view of a row, and has it read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..attention.scheduler import in_chunks
from ..attention.steps import closing_length, prompt_steps
from ..config import AttentionConfig
from ..search.heads import BLOCK_SIZE
from ..search.selection import union
from ..view.frame import Frame, Sizes, frame_of
from ..view.passages import Means, Search, Selection
from ..view.prompt import Prompt
from ..view.turns import Markup
from .body import Body
from .driver import Script
from .finder import Finder
from .history import History, View
from .indexing import Indexing


def first_view_room(config: AttentionConfig) -> int:
    """For a reply. Most are short, so it is little."""
    return config.n_local // 8 + config.block_size


@dataclass(frozen=True)
class Views:
    """In its scripts, the `given` tokens are the row's last."""

    history: History
    finder: Finder
    body: Body

    def new(self, given: range, on_body: Callable[[History], None] | None = None) -> Script:
        history, config = self.history, self._config
        earlier = history.view
        request = earlier.queries[0] if earlier and earlier.queries and history.asked else ()
        # Later views should not come too often.
        room = config.n_local // 4 + config.block_size if earlier else first_view_room(config)
        history.view = None
        prompt, frame = self._frame(room - config.block_size)
        yield from self.prepare(frame.end.start, min(frame.ranges[0].stop, frame.end.start), given)
        if on_body:
            on_body(history.fork())

        # The body may have been read further, for an earlier prompt.
        index = history.index.head(frame.end.start // BLOCK_SIZE)
        means = Means(self.finder.probe, None if config.retrieves else self.finder, config.search)
        search = Search(prompt, frame, index, means, request)
        yield from Indexing(history, self.finder).pieces(search.ranking.shortlist)
        found = search.select(room, history.index.pieces)
        yield from self._read(prompt, frame, found, room, given)

    def prepare(self, stop: int, opening: int, given: range) -> Script:
        """Make the tokens before `stop` ready to be searched. Unless blocks are stored, only the `opening` is kept."""
        history = self.history
        if self._config.retrieves:
            yield from self.body.read_up_to(stop, given)
        else:
            history.body = history.body.head(opening or self._config.exact_up_to)
            yield from self.body.read_up_to(opening, range(0))
        yield from Indexing(history, self.finder).up_to(stop // BLOCK_SIZE, given)

    def _frame(self, headroom: int) -> tuple[Prompt, Frame]:
        history, config = self.history, self._config
        asked = history.asked or history.num_tokens
        ids = self.body.ids
        sizes = Sizes(
            view=config.view_size - headroom,
            largest=config.budget - headroom,
            pinned=int(config.pinned_share * config.budget),
            end=config.view_end,
            grows=config.retrieves,
        )
        prompt = Prompt(ids, self.finder.markup, self.finder.spell)
        frame = frame_of(prompt, asked, sizes)
        if prompt.turns.size(frame.ranges) > frame.size:  # The budget is too small even for the template's markers.
            prompt = Prompt(ids, Markup(), self.finder.spell)
            frame = frame_of(prompt, asked, sizes)
        history.note_instructions(frame.needed)
        return prompt, frame

    def _read(self, prompt: Prompt, frame: Frame, found: Selection, room: int, given: range) -> Script:
        history, config = self.history, self._config
        ids = prompt.turns.joined(found.seen)
        # The body has read the text's start just as the view would, but the view must read its end for itself.
        shared = min(
            found.seen[0].stop, history.exact_until, len(ids) - closing_length(config), len(ids) - len(frame.end)
        )
        cache = history.body.head(max(shared, 0))
        # Long instructions take the place of blocks.
        blocks = min(config.blocks_beside_view, (config.budget - room - frame.size) // config.block_size + 1)
        if blocks:
            cache.borrow_blocks(history.body, frame.end.start, blocks)
        history.view = View(cache, history.num_tokens + room, found.seen, frame.ranges, found.queries)
        history.found = union([*history.found, *found.sources])
        own = given[-len(frame.end) :]
        steps = prompt_steps(len(ids) - cache.num_tokens, config)
        yield from in_chunks(cache, steps, ids[cache.num_tokens : len(ids) - len(own)], own, self.body.chunk_size)

    @property
    def _config(self) -> AttentionConfig:
        return self.history.config
