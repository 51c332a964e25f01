"""What a way to read must do. There are three, in rows/ways/: Exact, Lookup and Retrieve."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from ..settings.config import AttentionConfig
from .driver import Script
from .reading import Reading, Tokens

if TYPE_CHECKING:
    from .context_manager import ContextManager


@dataclass(frozen=True)
class Way(ABC):
    """It serves the rows whose length is among its `lengths`, and holds no state of theirs."""

    config: AttentionConfig
    lengths: range

    is_exact: ClassVar[bool] = False  # Whether each token sees all before it.
    stores_text: ClassVar[bool] = True  # Whether all of a prompt goes through the whole model.
    searches: ClassVar[bool] = False  # Whether it finds passages, for which it keeps an index of the text.

    @abstractmethod
    def read_prompt(self, row: ContextManager, prompt: Tokens, reading: Reading) -> Script:
        """Read it so that the row is ready to reply."""

    def read_background(self, row: ContextManager, text: Tokens, reading: Reading) -> Script:
        """Read a text that a later prompt will ask about. That may give no outputs."""
        return self.read_prompt(row, text, reading)

    @abstractmethod
    def room(self, row: ContextManager) -> int:
        """How many more tokens the row's latest cache can read, one after the other."""

    def make_room(self, row: ContextManager, here: Tokens, reading: Reading) -> Script:
        """Give the row a cache that has room. The tokens `here` are none, and only say how far the call has come."""
        return row.catch_up(reading)

    @property
    def in_words(self) -> str:
        """How a row is read this way, for someone who plans a run."""
        if self.is_exact:
            return "exactly, as the stock model reads it"
        seen = "with lookups" if self.config.retrieves else "through a window"
        return f"{seen}, within a budget of {self.config.budget:,} tokens"

    def describe(self, row: ContextManager) -> str:
        if self.is_exact:
            return "exact"
        return "lookup" if self.config.retrieves else "window"

    def in_sight(self, row: ContextManager) -> int:
        """About how many tokens the latest one could see."""
        return min(self.config.budget, row.num_tokens - 1)

    def num_read(self, row: ContextManager) -> int:
        """The row's first tokens that have been dealt with, of a prompt that is still being read."""
        return row.body.num_tokens

    def nearest_stop(self, row: ContextManager, length: int) -> int:
        """The most tokens, up to `length`, that can be kept without reading a long text again."""
        return length if length >= row.body.num_tokens else row.body.nearest_stop(length)

    @property
    def spare_tokens(self) -> int:
        """The most that a row holds in each layer besides its body."""
        return 0

    def index_bytes(self, head_dim: int) -> int:
        """For each token of a row."""
        return 0

    @property
    def notice(self) -> str | None:
        """What to tell a user whose row comes to be read this way, if they have not chosen it."""
        return None

    def _left(self, row: ContextManager) -> int:
        """Tokens until the row outgrows this way."""
        return self.lengths.stop - 1 - row.num_tokens


@dataclass(frozen=True)
class Ways:
    """Those that a row takes as it grows. `without_ids` serve a row that cannot read any of its tokens again."""

    with_ids: Sequence[Way]
    without_ids: Sequence[Way]

    def at(self, length: int, has_ids: bool = True) -> Way:
        ways = self.with_ids if has_ids and self.with_ids else self.without_ids
        return next(way for way in ways if length in way.lengths)
