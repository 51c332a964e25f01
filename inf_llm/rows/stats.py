"""What a user is told of a row's cache."""

from __future__ import annotations

from dataclasses import dataclass

from ..search.selection import Source


@dataclass(frozen=True)
class CacheStats:
    """`tokens` read; blocks stored and last retrieved, in a layer that retrieves; `bytes` in all layers.

    `sources` are the ranges of the row's tokens that the answer to its last prompt has drawn on so far. If not all of
    that prompt's instructions could stay in sight, `instructions_cut` says so. `tokens_reused` came from a store
    of pieces, and were not read. Those of a context that the row went on from do not count.
    """

    tokens: int
    blocks_stored: int
    blocks_retrieved: int
    bytes: int
    sources: tuple[Source, ...] = ()
    instructions_cut: bool = False
    tokens_reused: int = 0

    @property
    def bytes_per_token(self) -> float:
        return self.bytes / max(self.tokens, 1)
