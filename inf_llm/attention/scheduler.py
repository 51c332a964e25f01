"""Cuts what a row has to read into chunks, and chooses the chunks that share a pass. It never calls the model."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from .kv_cache import KVCache
from .state import Step

# A pass may be this much larger than its real tokens, and this many more.
_PADDING_SHARE = 1.25
_FREE_PADDING = 64


@dataclass(frozen=True)
class Chunk:
    """One row's share of a pass: the ids of its `lead`, and then the caller's tokens whose numbers are `given`.

    The caller gets outputs only for its own tokens.
    """

    row: KVCache
    steps: Sequence[Step]
    lead: Sequence[int]
    given: range

    @property
    def size(self) -> int:
        return len(self.lead) + len(self.given)


@dataclass(frozen=True)
class Pass:
    """Each chunk covers the last columns of its row of the input. If it `is_packed`, they lie end to end in one row.

    `upcoming` tokens are left for later passes, after which the longest of these rows will have `horizon`.
    """

    chunks: Sequence[Chunk]
    upcoming: int = 0
    horizon: int = 0
    is_packed: bool = False

    @functools.cached_property
    def width(self) -> int:
        sizes = [chunk.size for chunk in self.chunks]
        return sum(sizes) if self.is_packed else max([1, *sizes])

    @property
    def ends(self) -> list[int]:
        """Where each chunk ends, in the flattened input."""
        return list(accumulate([chunk.size if self.is_packed else self.width for chunk in self.chunks]))

    @property
    def is_for_keys(self) -> bool:
        """Whether the model may stop as soon as its last keys and values are written."""
        return self.is_packed and not any(chunk.given for chunk in self.chunks)


def in_chunks(
    row: KVCache, steps: Sequence[Step], lead: Sequence[int], given: range, chunk_size: int
) -> Iterator[Chunk]:
    """Whole steps, at most `chunk_size` tokens at a time unless one step is more."""
    first = start = stop = 0
    for count, step in enumerate(steps, 1):
        stop += step.size
        if count == len(steps) or stop + steps[count].size - start > chunk_size:
            own = given[max(start - len(lead), 0) : max(stop - len(lead), 0)]
            yield Chunk(row, steps[first:count], lead[start:stop], own)
            first, start = count, stop


def sharing_a_pass(chunks: Sequence[Chunk], chunk_size: int) -> list[int]:
    """The numbers of the first chunks, as many as fit `chunk_size` tokens with little padding.

    Padding must not reach a recurrent state, so there the chunks are equally long.
    """
    chosen: list[int] = []
    widest = tokens = 0
    for number, chunk in enumerate(chunks):
        if chunk.row.store.layout.recurrent and chunk.size != chunks[0].size:
            continue
        widest = max(widest, chunk.size)
        tokens += chunk.size
        if chosen and widest * (len(chosen) + 1) > min(chunk_size, _PADDING_SHARE * tokens + _FREE_PADDING):
            break
        chosen.append(number)
    return chosen
