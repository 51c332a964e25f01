"""Turns rows and their unread tokens into passes."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..lookup.base import Role
from ..lookup.election import elect_passages
from ..lookup.questions import ends_in_open_code
from ..lookup.transcript import Finder
from .row_cache import RowCache
from .state import Step
from .steps import even_steps, prompt_steps

Tokens = Sequence[int] | Tensor

_AFTER_PASSAGES = 64  # At least these last tokens of a prompt follow its passages, if the window has room.
_INDEXED_AT_ONCE = 32  # Blocks.


@dataclass(frozen=True)
class Chunk:
    """One row's share of a pass: `size` of its given tokens from `start` on, or else `ids` that it reads again."""

    reading: Reading
    start: int
    size: int
    steps: Sequence[Step]
    ids: Sequence[int] = ()


@dataclass(frozen=True)
class Pass:
    """Each chunk covers the last columns of its row of the input. `upcoming` tokens are left for later passes."""

    chunks: Sequence[Chunk]
    width: int
    upcoming: int = 0


class _Election(NamedTuple):
    """Passages go before token `cut`, and answer the tokens up to `end`."""

    cut: int
    end: int
    follows_prompt: bool
    chunk_size: int


class Reading:
    """The tokens that a row has been given: `done` are in a pass, and `unread` are not yet.

    With a `finder`, a row that has a transcript also reads passages again.
    """

    def __init__(self, row: RowCache, finder: Finder | None = None) -> None:
        self.row = row
        self.done = self.unread = 0
        self.body = 0  # The tokens of the prompt that come before its question and its passages.
        self._config, self._start, self._queue = row.store.config, row.num_tokens, deque[Chunk | _Election]()
        self._finder = finder if row.transcript else None
        self._due = row.transcript.due if row.transcript else None
        self._elections = 0

    @property
    def rereads_next(self) -> bool:
        return bool(self._queue) and (isinstance(self._queue[0], _Election) or bool(self._queue[0].ids))

    @property
    def is_one_chunk(self) -> bool:
        return len(self._queue) <= 1

    def add_prompt(self, ids: Tokens, chunk_size: int, rereads: bool = True, parts_body: bool = False) -> Reading:
        """Its last tokens decide what is retrieved. If it `parts_body`, no chunk has both the body and what follows."""
        config, length = self._config, len(ids)
        if length <= 1:
            return self.add_causal(ids, chunk_size)
        start, end = self._record(ids)
        self.row.forget_passages()
        self._due = None
        after = min(_AFTER_PASSAGES, config.n_local // 2, config.topk * config.block_size // 2)
        cut = config.page_start(max(end - max(after, 1), start))
        if rereads and config.blocks_at(end - 1) > config.topk and config.blocks_at(cut) and self._wants_passages(end):
            self.body = max(cut - start, 0)
            self.add(even_steps(self.body, Role.BULK, config), chunk_size)._add_election(cut, end, True, chunk_size)
            return self.add(prompt_steps(length - self.body, config), chunk_size)
        steps = prompt_steps(length, config)
        body = [step for step in steps if step.role is Role.BULK] if parts_body else []
        self.body = sum(step.size for step in body)
        return self.add(body, chunk_size).add(steps[len(body) :], chunk_size)

    def add_causal(self, ids: Tokens, chunk_size: int) -> Reading:
        """No token influences what an earlier one sees."""
        config, (start, end) = self._config, self._record(ids)
        if self._due is None and config.memory == "index":
            self._due = config.page_start(config.budget + config.block_size)
        while self._finder and self._due is not None and (at := max(self._due, start)) < end:
            self.add(even_steps(at - start, Role.CAUSAL, config), chunk_size)
            self._add_election(config.page_start(at), start := at, False, chunk_size)
        return self.add(even_steps(end - start, Role.CAUSAL, config), chunk_size)

    def add(self, steps: Sequence[Step], chunk_size: int = sys.maxsize) -> Reading:
        """Queue whole steps, in chunks of at most `chunk_size` tokens unless one step is more."""
        for run, size in _runs(steps, chunk_size):
            self._queue.append(Chunk(self, self.done + self.unread, size, run))
            self.unread += size
        return self

    def peek(self) -> Chunk:
        """The next chunk. The row's earlier passes must have run."""
        if self._finder and (self._elections or self._config.memory == "index"):
            self.row.index_blocks(self._finder, at_least=_INDEXED_AT_ONCE)
        if self._queue and isinstance(election := self._queue[0], _Election):
            self._queue.popleft()
            self._queue.extendleft(reversed(self._hold(election)))
        chunk = self._queue[0] if self._queue else Chunk(self, self.done, 0, ())
        assert isinstance(chunk, Chunk)
        return chunk

    def take(self) -> Chunk:
        chunk = self.peek()
        if self._queue:
            given = 0 if self._queue.popleft() is chunk and chunk.ids else chunk.size
            self.done, self.unread = self.done + given, self.unread - given
        return chunk

    def _record(self, ids: Tokens) -> tuple[int, int]:
        start = self._start + self.done + self.unread
        if self.row.transcript:
            self.row.transcript.keep_ids(start)  # The row may be a fork of one that had more to read.
            self.row.transcript.extend(ids)
        return start, start + len(ids)

    def _wants_passages(self, end: int) -> bool:
        """Open code would go on from a passage, so it makes do with retrieved blocks if the row keeps them."""
        if not (self._finder and self.row.transcript):
            return False
        return self._config.memory == "index" or not ends_in_open_code(self._finder, self.row.transcript.ids, end)

    def _add_election(self, cut: int, end: int, follows_prompt: bool, chunk_size: int) -> None:
        self._queue.append(_Election(cut, end, follows_prompt, chunk_size))
        self._elections += 1
        self._due = self._config.next_election(end)

    def _hold(self, election: _Election) -> list[Chunk]:
        """The passages, and then the row's tokens past the cut."""
        row, config, (cut, end, follows_prompt, chunk_size) = self.row, self._config, election
        assert row.transcript and self._finder
        self._elections -= 1
        again = row.transcript.ids[cut : row.num_tokens]
        row.rewind(cut)
        row.index_blocks(self._finder, at_least=1)
        passages, chunks = elect_passages(row.transcript, self._finder, config, cut, end, follows_prompt), []
        for ids, role in ((passages, Role.PASSAGE), (again, Role.QUESTION)):
            done = 0
            for run, size in _runs(even_steps(len(ids), role, config), chunk_size):
                chunks.append(Chunk(self, self.done, size, run, ids[done : (done := done + size)]))
        return chunks


def next_pass(readings: Iterable[Reading], chunk_size: int) -> Pass:
    """The next chunks of the rows nearest their end: as many as fit `chunk_size` tokens with little padding.

    Padding must not reach a recurrent state, so there the chunks are equally long.
    """
    waiting = sorted((reading for reading in readings if reading.unread), key=lambda reading: reading.unread)
    count = widest = tokens = 0
    ready = waiting
    if waiting and waiting[0].row.store.layout.recurrent:
        ready = [reading for reading in waiting if reading.peek().size == waiting[0].peek().size]
    for reading in ready:
        size = reading.peek().size
        widest, tokens = max(widest, size), tokens + size
        if count and widest * (count + 1) > min(chunk_size, 1.25 * tokens + 64):
            break
        count += 1
    return pass_of(ready[:count], waiting)


def pass_of(readings: Iterable[Reading], everyone: Iterable[Reading] = ()) -> Pass:
    """The next chunk of each of these rows, whatever that costs."""
    chunks = [reading.take() for reading in readings]
    return Pass(chunks, max([1] + [chunk.size for chunk in chunks]), sum(reading.unread for reading in everyone))


def _runs(steps: Sequence[Step], chunk_size: int) -> Iterator[tuple[Sequence[Step], int]]:
    first = size = 0
    for i, step in enumerate(steps, 1):
        size += step.size
        if i == len(steps) or size + steps[i].size > chunk_size:
            yield steps[first:i], size
            first, size = i, 0
