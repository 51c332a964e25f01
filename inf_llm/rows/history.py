"""All that one row remembers."""

from __future__ import annotations

import copy
import logging
import math
import sys
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ..attention.kv_cache import KVCache
from ..attention.store import Store
from ..search.heads import BLOCK_SIZE, HeadKeys
from ..search.index import TextIndex
from ..search.selection import Source
from .sources import drawn_on

logger = logging.getLogger("inf_llm")

_LISTED_AT_ONCE = 2**18  # As a list, ids take ten times the memory.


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


@dataclass(frozen=True)
class View:
    """A short prompt that stands for a long row, until the row has `until` tokens.

    `pinned` are the ranges of the row's tokens that it keeps whatever is asked, and `queries` those that were
    searched for. It is made of the ranges `seen`, and of all tokens since.
    """

    cache: KVCache
    until: int
    seen: Sequence[range]
    pinned: Sequence[range]
    queries: Sequence[Sequence[range]]


@dataclass(frozen=True)
class OpenPiece:
    """The body's last piece, which begins at the row's token `start`.

    Its `reader` holds so many tokens of `preface` and then its own. It is never changed, so forks of a row share it.
    """

    start: int
    preface: int
    reader: KVCache

    def head(self, length: int) -> OpenPiece | None:
        """As it was when the row had this length."""
        if length <= self.start:
            return None
        return replace(self, reader=self.reader.head(self.preface + length - self.start))


class Ids:
    """A row's ids. Fetching a decoded one from a GPU at once would make the host wait at every step."""

    def __init__(self) -> None:
        self.length = 0
        self._on_host = array("i")
        self._on_device: list[Tensor] = []

    def all(self) -> array[int]:
        for ids in self._on_device:
            self._on_host.extend(ids.tolist())
        self._on_device = []
        return self._on_host

    def extend(self, ids: Sequence[int] | Tensor) -> None:
        self.length += len(ids)
        if not isinstance(ids, Tensor):
            self.all().extend(ids if isinstance(ids, array) and ids.typecode == "i" else iter(ids))
        elif ids.is_cpu:
            for part in ids.split(_LISTED_AT_ONCE) if len(ids) > _LISTED_AT_ONCE else [ids]:
                self.all().extend(part.tolist())
        else:
            self._on_device.append(ids.clone())

    def fork(self) -> Ids:
        twin = copy.copy(self)
        twin._on_host = self._on_host[:]
        twin._on_device = self._on_device[:]
        return twin

    def truncate(self, length: int) -> None:
        del self.all()[length:]
        self.length = length


class History:
    """The `body` holds the row's first tokens. Up to `exact_until` each saw all before it, and the others were read as
    pieces, of which the last is kept open as `piece`. A row with no `ids` has nothing but a body, read in order.

    Past what fits, the body of a row with `ids` looks nothing up and lags behind, so that its keys never depend on
    what was asked. The first `asked` tokens are the last prompt. Its end and its reply are read by the `tail`, a fork
    of the body, or in a `view` of the passages that `index` has `found`. The scripts write all of these.

    Its `config` is the store's, or what that steps down to at the row's length. It holds until `config_ends` tokens.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.config, self.config_ends = store.depths.at(0)
        self.body = KVCache(store)
        self.exact_until = store.config.exact_up_to
        self.piece: OpenPiece | None = None
        self.tokens_reused = 0
        self.ids = Ids() if store.config.keeps_ids else None
        self.index = TextIndex()
        self.tail: KVCache | None = None
        self.view: View | None = None
        self.asked = 0
        self.found: tuple[Source, ...] = ()
        self.instructions_cut = False

    @property
    def num_tokens(self) -> int:
        return self.ids.length if self.ids else self.body.num_tokens

    @property
    def num_read(self) -> int:
        """Its first tokens that are in the body or, where that stays short, in the index."""
        config, index = self.config, self.index
        if config.retrieves or not self.ids:
            return self.body.num_tokens
        blocks = index.keys.num_blocks if config.memory == "index" and index.keys.heads else index.num_blocks
        return max(self.body.num_tokens, blocks * BLOCK_SIZE)

    @property
    def cache(self) -> KVCache:
        """The one that read the latest token."""
        return self.view.cache if self.view else self.tail or self.body

    @property
    def caches(self) -> Sequence[KVCache]:
        """Those that hold its pages. A tail has the body's."""
        caches = [self.body, self.view.cache] if self.view else [self.cache]
        return [*caches, self.piece.reader] if self.piece else caches

    @property
    def sources(self) -> tuple[Source, ...]:
        """By the model's attention where its tokens look up blocks, and else the passages that it was shown."""
        drawn = self.cache.drawn
        return self.found if drawn is None else drawn_on(drawn, self.asked or self.num_tokens, self.store.config)

    def add_prompt(self, ids: Sequence[int] | Tensor) -> None:
        assert self.ids
        self.ids.extend(ids)
        self.end_prompt()
        self.fit_depth(self.num_tokens)

    def keep_exact(self, length: int) -> None:
        """Cut the body back to its exact tokens, and to `length`. That far, it is to be read exactly."""
        kept = min(self.exact_until, length)
        if self.body.num_tokens > kept:
            self.body = self.body.head(kept)
        self.exact_until = length
        self.piece = None

    def fit_depth(self, length: int) -> None:
        """Take the settings for a row this long. The scripts then read or drop what those call for."""
        depths = self.store.depths
        config, ends = depths.at(length) if self.ids else (self.store.config, sys.maxsize)
        if config.memory != self.config.memory:
            if ends > self.config_ends and self.ids:
                logger.warning(depths.explain(length))
            self.tail = None
            self.view = None
            self.index = self.index.with_keys(HeadKeys())
        self.config = config
        self.config_ends = ends

    def end_prompt(self) -> None:
        """All that it has is now its prompt, for which nothing has been looked up yet."""
        self.asked = self.num_tokens
        self.tail = None
        self.view = None
        self.found = ()
        self.instructions_cut = False

    def note_instructions(self, needed: int) -> None:
        """If they were cut, they `needed` so many tokens. Each such prompt gets one warning."""
        config = self.store.config
        if needed and config.pinned_share and not self.instructions_cut:
            logger.warning(
                f"the instructions of this prompt have {needed:,} tokens, and not all of them stay in sight; "
                f"they need at least budget={math.ceil(needed / config.pinned_share)}, or a larger pinned_share"
            )
        self.instructions_cut |= needed > 0

    @property
    def is_exact(self) -> bool:
        """Whether each of its tokens saw all before it."""
        return self.config.type == "origin" or self.config.fits(self.num_tokens)

    @property
    def is_in_pieces(self) -> bool:
        return bool(self.ids) and self.store.reads_pieces and self.body.num_tokens > self.exact_until

    @property
    def share_in_view(self) -> float:
        """Of the row's tokens, about how many the latest one could see."""
        config = self.config
        if self.is_exact:
            return 1.0
        seen = (
            self.view.cache.num_tokens + config.blocks_beside_view * config.block_size if self.view else config.budget
        )
        return min(seen, self.num_tokens - 1) / self.num_tokens

    def stats(self) -> CacheStats:
        config = self.store.config
        stored = config.blocks_at(self.num_tokens) if config.topk else 0
        retrieved = max(state.num_retrieved for state in self.cache.paged)
        size = sum(cache.nbytes for cache in self.caches) + self.index.nbytes
        size += 4 * self.ids.length if self.ids else 0
        reused = min(self.tokens_reused, self.num_tokens)
        return CacheStats(self.num_tokens, stored, retrieved, size, self.sources, self.instructions_cut, reused)

    def fork(self) -> History:
        twin = copy.copy(self)
        twin.body = self.body.fork()
        twin.ids = self.ids and self.ids.fork()
        twin.tail = self.tail and self.tail.fork()
        twin.view = self.view and replace(self.view, cache=self.view.cache.fork())
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> History:
        return self.fork()

    def nearest_stop(self, length: int) -> int:
        """The most tokens, up to `length`, that can be kept without reading a long text again."""
        is_body_short = self.ids and not self.config.retrieves
        if is_body_short or length >= self.body.num_tokens:
            return length
        return self.body.nearest_stop(length)

    def can_truncate(self, length: int) -> bool:
        return 0 <= length <= self.num_tokens and self.nearest_stop(length) == length

    def truncate(self, length: int) -> None:
        if not self.can_truncate(length):
            raise ValueError(f"cannot truncate these {self.num_tokens} tokens to {length}; read them again instead")
        if length == self.num_tokens:
            return
        self.body = self.body.head(length)
        self.piece = self.piece and self.piece.head(length)
        self.index = self.index.head(length // BLOCK_SIZE)
        tail = self.tail
        is_in_reply = tail and self.asked <= length <= tail.num_tokens and tail.can_truncate(length)
        self.tail = tail.head(length) if tail and is_in_reply else None
        self.view = None
        self.asked = min(self.asked, length)
        self.found = ()
        if self.ids:
            self.ids.truncate(length)
            self.fit_depth(length)

    def head(self, length: int) -> History:
        """A fork with the first `length` tokens; fewer, or none, if the state at that point is gone."""
        twin = self.fork()
        twin.truncate(self.nearest_stop(length))
        return twin
