"""How one row's tokens are cut into steps, and steps into chunks. A row's plan depends on that row alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ..config import AttentionConfig

# The steps that end a prompt, from its end backwards. The question is usually here.
_CLOSING_SIZES = (1, 32, 96)


class Role(Enum):
    BULK = auto()  # The body of a prompt: looks up with a few probe queries, or not at all.
    QUESTION = auto()  # The end of a prompt: every query votes.
    CAUSAL = auto()  # Decoding and scoring: no query influences what an earlier one sees.


@dataclass(frozen=True)
class Step:
    size: int
    role: Role
    opens_prompt: bool = False


def plan_prompt(length: int, config: AttentionConfig) -> list[Step]:
    """Steps counted from the right, so the ragged one comes first. A lone token is a decoding step."""
    if length <= 1:
        return plan_causal(length, config)
    backwards: list[tuple[int, Role]] = []
    while length:
        closing = len(backwards) < len(_CLOSING_SIZES)
        size = min(length, config.exc_block_size, _CLOSING_SIZES[len(backwards)] if closing else length)
        backwards.append((size, Role.QUESTION if closing else Role.BULK))
        length -= size
    return [Step(size, role, opens_prompt=i == 0) for i, (size, role) in enumerate(reversed(backwards))]


def closing_length(config: AttentionConfig) -> int:
    """The tokens at the end of a prompt that count as its question."""
    return sum(min(size, config.exc_block_size) for size in _CLOSING_SIZES)


def plan_causal(length: int, config: AttentionConfig) -> list[Step]:
    size = config.exc_block_size
    return [Step(min(size, length - start), Role.CAUSAL) for start in range(0, length, size)]


def split_chunks(steps: Sequence[Step], chunk_size: int) -> list[list[Step]]:
    """Runs of whole steps, each at most `chunk_size` tokens unless it is a single step."""
    chunks: list[list[Step]] = []
    room = 0
    for step in steps:
        if step.size > room:
            chunks.append([])
            room = chunk_size
        chunks[-1].append(step)
        room -= step.size
    return chunks


def fill_pass(widths: Iterable[int], chunk_size: int) -> int:
    """How many of the first rows, with chunks this wide, fit a pass of `chunk_size` tokens with little padding."""
    taken: list[int] = []
    for width in widths:
        padded = max([*taken, width]) * (len(taken) + 1)
        if taken and padded > min(chunk_size, 1.25 * (sum(taken) + width) + 64):
            break
        taken.append(width)
    return len(taken)


def count_tokens(steps: Sequence[Step]) -> int:
    return sum(step.size for step in steps)
