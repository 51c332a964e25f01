"""Cuts a row's tokens into steps, and turns rows and their steps into passes. A row's steps depend on it alone."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..config import AttentionConfig
from ..lookup.base import Role
from .row_cache import RowCache
from .state import Step

# The steps that end a prompt, from its end backwards. The question is usually here.
_CLOSING_SIZES = (1, 32, 96)


@dataclass(frozen=True)
class Chunk:
    """One row's share of a pass: `size` of its reading's tokens, from `start` on."""

    reading: Reading
    start: int
    size: int
    steps: Sequence[Step]


@dataclass(frozen=True)
class Pass:
    """Each chunk covers the last columns of its row of the input. `upcoming` tokens are left for later passes."""

    chunks: Sequence[Chunk]
    width: int
    upcoming: int = 0


class Reading:
    """The tokens that a row has been given: `done` are in a pass, and `unread` are not yet."""

    def __init__(self, row: RowCache) -> None:
        self.row = row
        self.done = self.unread = 0
        self.chunks: deque[Chunk] = deque()

    def add(self, steps: Sequence[Step], chunk_size: int = sys.maxsize) -> Reading:
        """Queue whole steps, in chunks of at most `chunk_size` tokens unless one step is more."""
        first = size = 0
        for i, step in enumerate(steps, 1):
            size += step.size
            if i == len(steps) or size + steps[i].size > chunk_size:
                self.chunks.append(Chunk(self, self.done + self.unread, size, steps[first:i]))
                self.unread, first, size = self.unread + size, i, 0
        return self


def next_pass(readings: Iterable[Reading], chunk_size: int) -> Pass:
    """The next chunks of the rows nearest their end: as many as fit `chunk_size` tokens with little padding."""
    waiting = sorted((reading for reading in readings if reading.chunks), key=lambda reading: reading.unread)
    count = widest = tokens = 0
    for reading in waiting:
        widest, tokens = max(widest, reading.chunks[0].size), tokens + reading.chunks[0].size
        if count and widest * (count + 1) > min(chunk_size, 1.25 * tokens + 64):
            break
        count += 1
    return pass_of(waiting[:count], waiting)


def pass_of(readings: Iterable[Reading], everyone: Iterable[Reading] = ()) -> Pass:
    """The next chunk of each of these rows, whatever that costs."""
    chunks = [each.chunks.popleft() if each.chunks else Chunk(each, each.done, 0, ()) for each in readings]
    for chunk in chunks:
        chunk.reading.done += chunk.size
        chunk.reading.unread -= chunk.size
    return Pass(chunks, max([1] + [chunk.size for chunk in chunks]), sum(reading.unread for reading in everyone))


def prompt_steps(length: int, config: AttentionConfig) -> list[Step]:
    """Counted from the right, so the ragged one comes first. A lone token is a decoding step."""
    if length <= 1:
        return causal_steps(length, config)
    backwards: list[tuple[int, Role]] = []
    while length:
        closing = len(backwards) < len(_CLOSING_SIZES)
        size = min(length, config.exc_block_size, _CLOSING_SIZES[len(backwards)] if closing else length)
        backwards.append((size, Role.QUESTION if closing else Role.BULK))
        length -= size
    return [Step(size, role, opens_prompt=i == 0) for i, (size, role) in enumerate(reversed(backwards))]


def causal_steps(length: int, config: AttentionConfig) -> list[Step]:
    size = config.exc_block_size
    return [Step(min(size, length - start), Role.CAUSAL) for start in range(0, length, size)]


def closing_length(config: AttentionConfig) -> int:
    """The tokens at the end of a prompt that count as its question."""
    return sum(min(size, config.exc_block_size) for size in _CLOSING_SIZES)
