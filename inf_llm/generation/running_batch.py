"""The one generation loop. Rows join and leave between steps."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count

from ..attention.batch import Batch
from ..attention.steps import fill_pass
from ..attention.workspace import Workspace
from ..config import require_count
from ..hf.runner import Runner
from .row import Piece, Request, Row

Progress = Callable[[int, int], None]  # (given tokens read, given tokens in all)


class RunningBatch:
    """A step decodes one token for the rows that are replying, and reads one chunk for the others.

    All rows must descend from one context, so that they share its store.
    """

    def __init__(self, runner: Runner, chunk_size: int) -> None:
        require_count("chunk_size", chunk_size, 1)
        self.rows: list[Row] = []
        self._runner = runner
        self._chunk_size = chunk_size
        self._numbers = count()
        self._workspace = Workspace()

    def add(self, requests: Sequence[Request]) -> list[Row]:
        """Admit all of the requests, or raise and admit none."""
        for request in requests:
            check_ids([*request.prompt, *request.scored], self._runner.vocab_size)
        rows = [Row(next(self._numbers), request, self._chunk_size) for request in requests]
        if rows:
            self._runner.require_room(rows[0].cache.store, [row.unread for row in self.rows + rows])
        self.rows += rows
        return rows

    def drop(self, row: Row) -> None:
        self.rows.remove(row)
        if not self.rows:
            self._workspace = Workspace()

    def step(self, decode: bool = True, read: bool = True) -> list[Piece]:
        """Finished rows leave the batch."""
        if decode:
            self._forward([row for row in self.rows if row.reply], self._workspace)
        if read:
            self._read()
        pieces = []
        for row in [row for row in self.rows if not row.is_reading and (decode or not row.reply)]:
            pieces.append(row.produce())
            if row.finish_reason:
                self.drop(row)
        return pieces

    def run(self, progress: Progress | None = None) -> Iterator[Piece]:
        """Step until no row is left. All prompts are read first, so that the rows decode together."""
        total = sum(row.unread for row in self.rows)
        while self.rows:
            is_reading = any(row.is_reading for row in self.rows)
            pieces = self.step(decode=not is_reading)
            if progress and is_reading:
                progress(total - sum(row.unread for row in self.rows), total)
            yield from pieces

    def _read(self) -> None:
        """One forward pass, for the rows nearest their end."""
        rows = sorted((row for row in self.rows if row.is_reading), key=lambda row: row.unread)
        self._forward(rows[: fill_pass((len(row.next_input()[0]) for row in rows), self._chunk_size)], None)

    def _forward(self, rows: list[Row], workspace: Workspace | None) -> None:
        if not rows:
            return
        tokens, steps, keep = zip(*(row.next_input() for row in rows), strict=True)
        upcoming = max(sum(row.unread for row in self.rows) - sum(map(len, tokens)), 0) if workspace is None else 0
        batch = Batch(rows[0].cache.store, [row.cache for row in rows], steps, upcoming, workspace)
        for row, logits in zip(rows, self._runner.logits(batch, tokens, keep).split(list(keep)), strict=True):
            row.advance(logits)


def check_ids(ids: Iterable[int], vocab_size: int) -> list[int]:
    """The ids as a list of ints."""
    try:
        checked = list(map(operator.index, ids))
    except TypeError as error:
        raise ValueError(f"token ids must be a list of whole numbers for each row: {error}") from error
    if checked and not 0 <= min(checked) <= max(checked) < vocab_size:
        culprit = min(checked) if min(checked) < 0 else max(checked)
        raise ValueError(f"token id {culprit} is outside the model's vocabulary of {vocab_size}")
    return checked
