"""Lookup: the model sees the sinks, the window and some of the stored blocks."""

from __future__ import annotations

from dataclasses import dataclass

from ...attention.steps import closing_start
from ..context_manager import ContextManager
from ..driver import Script
from ..reading import Reading, Tokens
from ..way import Way
from .in_order import read_in_order


@dataclass(frozen=True)
class Lookup(Way):
    """The text is stored, and each token of the request and the reply takes its own blocks.

    A row may go on in this way until it has `longest` tokens, though a prompt of that length would get a view.
    """

    longest: int
    keeps_a_piece: bool

    def read_prompt(self, row: ContextManager, prompt: Tokens, reading: Reading) -> Script:
        row.add_prompt(prompt)
        before_request = row.asked - self.config.closing
        if reading.before_request and row.body.num_tokens < before_request:
            yield from row.store_text(before_request, prompt.numbers, reading)
            reading.before_request(before_request)
        yield from self.read_request(row, prompt.numbers, reading)

    def read_request(self, row: ContextManager, given: range, reading: Reading) -> Script:
        return self._look_up(row, closing_start(row.asked, self.config), given, reading)

    def read_background(self, row: ContextManager, text: Tokens, reading: Reading) -> Script:
        row.add_prompt(text)
        yield from row.store_text(closing_start(row.asked, self.config), text.numbers, reading)

    def room(self, row: ContextManager) -> int:
        """Text that is only scored asks nothing, so the body reads it, and looks up blocks as it goes."""
        return self.longest - row.num_tokens if row.tail or not row.asked else 0

    def make_room(self, row: ContextManager, here: Tokens, reading: Reading) -> Script:
        has_scored_it = row.body.num_tokens == row.num_tokens  # Then it has looked up blocks for the prompt already.
        start = row.num_tokens if has_scored_it else closing_start(row.asked, self.config)
        return self._look_up(row, start, here.numbers, reading)

    @property
    def spare_tokens(self) -> int:
        return self.config.piece_room if self.keeps_a_piece else 0

    def _look_up(self, row: ContextManager, start: int, given: range, reading: Reading) -> Script:
        if row.body.num_tokens > start:
            row.body = row.body.head(start)
        return row.look_up(start, given, reading)


@dataclass(frozen=True)
class LookupInOrder(Way):
    """The body reads all tokens, and looks up blocks as it goes. The baselines read so, and take no blocks.

    It serves the lookups that choose once for a whole step, and rows whose tokens cannot be read again.
    """

    def read_prompt(self, row: ContextManager, prompt: Tokens, reading: Reading) -> Script:
        return read_in_order(row, prompt, reading)

    def room(self, row: ContextManager) -> int:
        return self._left(row)
