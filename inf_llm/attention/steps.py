"""How a row's tokens are cut into steps. That depends on the row alone, so a batch gives what its rows would."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from ..config import AttentionConfig
from ..lookup.base import Role
from .state import Step

# The steps that end a prompt, from its end backwards. The question is usually here.
_CLOSING_SIZES = (1, 32, 96)
# A view already has what its question found, and each of its probes scans every stored key. So it makes fewer.
_VIEW_CLOSING_SIZES = (1, 32)


def prompt_steps(length: int, config: AttentionConfig) -> list[Step]:
    return _steps_ending_in(_CLOSING_SIZES, length, config)


def view_steps(length: int, config: AttentionConfig) -> list[Step]:
    return _steps_ending_in(_VIEW_CLOSING_SIZES, length, config)


def _steps_ending_in(closing_sizes: Sequence[int], length: int, config: AttentionConfig) -> list[Step]:
    """Counted from the right, so the ragged one comes first. A lone token is a decoding step."""
    if length <= 1:
        return even_steps(length, Role.CAUSAL, config)
    backwards: list[tuple[int, Role]] = []
    while length:
        closing = len(backwards) < len(closing_sizes)
        size = min(length, config.exc_block_size, closing_sizes[len(backwards)] if closing else length)
        backwards.append((size, Role.QUESTION if closing else Role.BULK))
        length -= size
    return [Step(size, role, opens_prompt=i == 0) for i, (size, role) in enumerate(reversed(backwards))]


def even_steps(length: int, role: Role, config: AttentionConfig) -> list[Step]:
    size = config.exc_block_size
    return [Step(min(size, length - start), role) for start in range(0, length, size)]


def body_steps(start: int, stop: int, config: AttentionConfig) -> list[Step]:
    """Cut at fixed places, so that a text's keys do not depend on how many calls it came in."""
    size = config.exc_block_size
    edges = [start, *range(start - start % size + size, stop, size), stop]
    return [Step(end - begin, Role.BULK, lag=begin % size) for begin, end in pairwise(edges)]


def closing_length(config: AttentionConfig) -> int:
    """The tokens at the end of a prompt that count as its question."""
    return sum(min(size, config.exc_block_size) for size in _CLOSING_SIZES)
