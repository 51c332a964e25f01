"""The settings in force, and the sizes that follow from them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

Settings = Mapping[str, Any]  # By name, as a user gave them.

LOOKUPS = ("mass", "paper")
USER_LOOKUPS: dict[str, type] = {}
USER_SEARCHES: dict[str, type] = {}

_CLOSING = 128  # Tokens at most, at a prompt's end, that look up blocks. A request is usually among them.
STORING = ("auto", "full")  # The values of `memory` under which a row's blocks are stored.


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """The settings of docs/settings.md. None means that the device decides.

    Two fields follow from what was not given. With no budget, a row is exact up to `exact_window` tokens. Where blocks
    are stored and no view is asked for, a row has none up to `viewless_window` tokens.
    """

    type: str = "inf-llm"
    lookup: str = "mass"
    search: str | None = None
    n_init: int
    n_local: int
    block_size: int
    topk: int
    exc_block_size: int
    piece_size: int = 1
    piece_lead: int = 0
    reread: int = 0
    pinned_share: float = 0.5
    memory: str = "full"
    memory_limit: float | None = None
    shortlist: int = 0
    bulk_probes: int = 0
    lookup_interval: int = 16
    repr_topk: int = 4
    base: float | None = None
    distance_scale: float = 1.0
    yarn: float | None = None
    exact_window: int = 0
    viewless_window: int = 0

    block_dtype: str | None = None
    index_bits: int | None = None
    offload: bool | None = None
    offload_dir: str | None = None
    max_cached_block: int | None = None
    pin_memory: bool = True
    fattn: bool | None = None
    graphs: bool | None = None
    onednn: bool | None = None

    @functools.cached_property
    def budget(self) -> int:
        return self.n_init + self.topk * self.block_size + self.n_local

    @property
    def reach(self) -> int:
        """The most consecutive positions that one step can use."""
        return self.budget + self.block_size + self.exc_block_size

    @property
    def piece_room(self) -> int:
        """The most tokens in the short prompt that a piece is read as."""
        return self.budget + self.block_size

    @property
    def uses_far_keys(self) -> bool:
        """Whether keys outside the window share one distance instead of taking consecutive positions."""
        return self.type == "infinite-lm" or (self.type == "inf-llm" and self.lookup == "paper")

    @property
    def retrieves(self) -> bool:
        """Whether stored keys and values come back into view."""
        return self.topk > 0 and self.memory in STORING

    @functools.cached_property
    def looks_per_token(self) -> bool:
        is_per_token = self.lookup == "mass" or getattr(USER_LOOKUPS.get(self.lookup), "is_per_token", False)
        return self.retrieves and is_per_token

    @property
    def closing(self) -> int:
        """The tokens at the end of a prompt that count as its request."""
        return min(_CLOSING, self.n_local)

    @functools.cached_property
    def exact_up_to(self) -> int:
        """A row of so many tokens gets the stock model's result."""
        return max(self.budget + self.block_size, self.exact_window)

    @property
    def keeps_blocks(self) -> bool:
        return self.type == "origin" or self.retrieves

    def fits(self, length: int) -> bool:
        """Whether the last token of a row this long can see all the others."""
        return length <= self.exact_up_to

    def blocks_at(self, length: int) -> int:
        """Whole blocks that have left the window of a row this long."""
        return max(length - self.n_init - self.n_local, 0) // self.block_size


SETTINGS = tuple(field.name for field in fields(AttentionConfig) if not field.name.endswith("_window"))
# These say where and how fast things run. Beyond rounding, they do not change a result.
PLACEMENT_SETTINGS = ("max_cached_block", "pin_memory", "fattn", "graphs", "onednn")
