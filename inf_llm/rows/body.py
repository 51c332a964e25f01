"""Reads a row's tokens into its body, which may lag behind its ids."""

from __future__ import annotations

from array import array
from dataclasses import dataclass

from ..attention.scheduler import in_chunks
from ..attention.steps import body_steps
from .driver import Script
from .history import History


@dataclass(frozen=True)
class Body:
    history: History
    chunk_size: int

    @property
    def ids(self) -> array[int]:
        assert self.history.ids
        return self.history.ids.all()

    def catch_up(self) -> Script:
        return self.read_up_to(self.history.num_tokens, range(0))

    def read_up_to(self, stop: int, given: range) -> Script:
        """The `given` tokens are the row's last."""
        body = self.history.body
        start = body.num_tokens
        if start < stop:
            first_given = self.history.num_tokens - len(given)
            steps = body_steps(start, stop, self.history.store.config)
            own = given[max(start - first_given, 0) : max(stop - first_given, 0)]
            yield from in_chunks(body, steps, self.ids[start : min(first_given, stop)], own, self.chunk_size)
