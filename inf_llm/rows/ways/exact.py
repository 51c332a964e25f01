"""Exact: the model sees everything, and gives the stock model's result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ..context_manager import ContextManager
from ..driver import Script
from ..reading import Reading, Tokens
from ..way import Way
from .in_order import read_in_order


@dataclass(frozen=True)
class Exact(Way):
    """A row that outgrows it goes on by the way that comes `next`."""

    next: Way | None = None

    is_exact: ClassVar[bool] = True

    def read_prompt(self, row: ContextManager, prompt: Tokens, reading: Reading) -> Script:
        return read_in_order(row, prompt, reading)

    def room(self, row: ContextManager) -> int:
        """The next way may go on in the same cache. Then one pass can serve both."""
        return max(self._left(row), self.next.room(row) if self.next else 0)

    def nearest_stop(self, row: ContextManager, length: int) -> int:
        return self.next.nearest_stop(row, length) if self.next else super().nearest_stop(row, length)
