"""How a row's tokens are cut into steps. That depends on the row alone, so a batch gives what its rows would."""

from __future__ import annotations

from itertools import pairwise

from ..lookup.base import Role
from ..settings.config import AttentionConfig
from .state import Step

# Where a lookup serves a whole step: the steps that end a prompt, from its end backwards.
_CLOSING_SIZES = (1, 32, 96)


def prompt_steps(length: int, config: AttentionConfig) -> list[Step]:
    """Counted from the right, so the ragged one comes first. A lone token is a decoding step."""
    if length <= 1:
        return even_steps(length, Role.CAUSAL, config)
    backwards: list[Step] = []
    while length:
        closing = len(backwards) < len(_CLOSING_SIZES)
        size = min(length, config.exc_block_size, _CLOSING_SIZES[len(backwards)] if closing else length)
        backwards.append(Step(size, Role.QUESTION if closing else Role.BULK))
        length -= size
    return backwards[::-1]


def steps_in_order(start: int, stop: int, config: AttentionConfig) -> tuple[list[Step], list[Step]]:
    """For a prompt that the body reads whole: the steps of its text, and those of the request at its end."""
    if not config.looks_per_token:
        steps = prompt_steps(stop - start, config)
        count = sum(step.role is Role.BULK for step in steps)
        return steps[:count], steps[count:]
    request = max(stop - config.closing, start)
    looking = min(max(closing_start(stop, config), start), stop)
    closing = body_steps(request, looking, config) + even_steps(stop - looking, Role.QUESTION, config)
    return body_steps(start, request, config), closing


def closing_start(length: int, config: AttentionConfig) -> int:
    """For a prompt this long, the first token that looks for itself. It may be one of the reply's."""
    return max(length - config.closing, config.exact_up_to)


def even_steps(length: int, role: Role, config: AttentionConfig) -> list[Step]:
    size = config.exc_block_size
    return [Step(min(size, length - start), role) for start in range(0, length, size)]


def body_steps(start: int, stop: int, config: AttentionConfig) -> list[Step]:
    """Cut at fixed places, so that a text's keys do not depend on how many calls it came in."""
    size = config.exc_block_size
    anchor = config.exact_up_to  # No step is exact only in part.
    edges = [start, *range(start - (start - anchor) % size + size, stop, size), stop]
    lags = (min((begin - anchor) % size, begin) for begin in edges)
    return [
        Step(end - begin, Role.BULK, lag)
        for (begin, end), lag in zip(pairwise(edges), lags, strict=False)
        if end > begin
    ]


def closing_length(config: AttentionConfig) -> int:
    """The most tokens at the end of a prompt that look up blocks."""
    return (
        config.closing if config.looks_per_token else sum(min(size, config.exc_block_size) for size in _CLOSING_SIZES)
    )
