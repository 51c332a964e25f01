"""How a row's tokens are cut into steps. That depends on the row alone, so a batch gives what its rows would."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise

from ..config import AttentionConfig
from ..lookup.base import Role
from .state import Step

# The steps that end a prompt, from its end backwards. The question is usually here.
_CLOSING_SIZES = (1, 32, 96)
# Each probe scans every stored key. Past this many, the first of a view's closing steps makes fewer probes.
_KEYS_FOR_EVERY_PROBE = 8192


def prompt_steps(length: int, config: AttentionConfig) -> list[Step]:
    """Counted from the right, so the ragged one comes first. A lone token is a decoding step."""
    if length <= 1:
        return even_steps(length, Role.CAUSAL, config)
    backwards: list[tuple[int, Role]] = []
    while length:
        closing = len(backwards) < len(_CLOSING_SIZES)
        size = min(length, config.exc_block_size, _CLOSING_SIZES[len(backwards)] if closing else length)
        backwards.append((size, Role.QUESTION if closing else Role.BULK))
        length -= size
    return [Step(size, role, opens_prompt=i == 0) for i, (size, role) in enumerate(reversed(backwards))]


def view_steps(length: int, stored: int, config: AttentionConfig) -> list[Step]:
    """As a prompt's, for a view that looks up blocks among `stored` tokens."""
    steps = prompt_steps(length, config)
    first_closing = -len(_CLOSING_SIZES)
    if len(steps) >= len(_CLOSING_SIZES) and stored > _KEYS_FOR_EVERY_PROBE:
        steps[first_closing] = replace(steps[first_closing], stride=math.ceil(stored / _KEYS_FOR_EVERY_PROBE))
    return steps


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
