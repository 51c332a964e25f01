"""Gives an index the keys of its blocks: of all of them, or of the samples that a query's words lead to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from torch import Tensor

from ..settings.limits import CHUNK_SIZE
from .heads import BLOCK_SIZE, Head, HeadKeys, Part
from .index import SAMPLE, TextIndex

LEAD_IN = BLOCK_SIZE // 2  # Tokens that are read before some blocks, so that their first words have a context.
_PART = CHUNK_SIZE // BLOCK_SIZE - 2  # Blocks that fill a pass, with their lead-in.
_SAMPLES_AT_ONCE = CHUNK_SIZE // (SAMPLE * BLOCK_SIZE + 2 * LEAD_IN)

ReadKeys = Callable[[TextIndex, Sequence[range]], list[Part]]


class Reader(Protocol):
    """What a search needs of a model. hf/heads/finder.py provides it."""

    def empty_keys(self) -> HeadKeys:
        """For the model's own heads; for none if it has no tokenizer."""

    def keys(self, index: TextIndex, runs: Sequence[range]) -> list[Part]:
        """For each run of blocks, from the lower layers alone."""

    def queries(self, texts: Sequence[str], heads: Sequence[Head]) -> list[Tensor]: ...


def with_heads(index: TextIndex, reader: Reader) -> TextIndex:
    """An index that was stored keeps those that it was made with."""
    return index if index.keys.heads else index.with_keys(reader.empty_keys())


def reading_all(index: TextIndex, read: ReadKeys) -> Iterator[TextIndex]:
    """The index after each pass. Parts start at fixed places, so keys do not depend on how a text arrived."""
    keys = index.keys
    if keys.heads and keys.num_blocks < index.num_blocks:
        keys = keys.blocks(0, keys.num_blocks - keys.num_blocks % _PART)
        for first in range(keys.num_blocks, index.num_blocks, _PART):
            keys = keys.with_parts(*read(index, [range(first, min(first + _PART, index.num_blocks))]))
            yield index.with_keys(keys)


def reading_samples(index: TextIndex, numbers: Sequence[int], read: ReadKeys) -> Iterator[TextIndex]:
    """The same, for those samples that no earlier query has needed."""
    missing = [number for number in numbers if number not in index.samples]
    for first in range(0, len(missing), _SAMPLES_AT_ONCE):
        some = missing[first : first + _SAMPLES_AT_ONCE]
        keys = read(index, [range(number * SAMPLE, (number + 1) * SAMPLE) for number in some])
        index = index.with_samples(dict(zip(some, keys, strict=True)))
        yield index
