"""One layer's part of a row, for those who study a cache."""

from __future__ import annotations

from .history import History


class ContextManager:
    """One row's keys and values, as one layer sees them. The layers of a row fork and truncate together."""

    def __init__(self, history: History, layer: int) -> None:
        self._history = history
        self._layer = layer

    @property
    def num_tokens(self) -> int:
        """Tokens read so far."""
        return self._history.num_tokens

    @property
    def num_blocks(self) -> int:
        """Blocks stored outside the window."""
        config = self._history.body.state_of(self._layer).table.pool.config
        return config.blocks_at(self.num_tokens) if config.topk else 0

    @property
    def num_retrieved(self) -> int:
        """Blocks that the latest step attended to."""
        return self._history.cache.state_of(self._layer).num_retrieved

    @property
    def nbytes(self) -> int:
        """Stored keys, values and index, counting in full the pages shared with forks."""
        return sum(cache.state_of(self._layer).layer_bytes(self._layer) for cache in self._history.caches)

    def fork(self) -> ContextManager:
        """An independent copy, which shares the pages."""
        return ContextManager(self._history.fork(), self._layer)

    def can_truncate(self, length: int) -> bool:
        """False where the state at `length` is gone."""
        return self._history.can_truncate(length)

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens."""
        self._history.truncate(length)

    def __deepcopy__(self, memo: dict[int, object]) -> ContextManager:
        return self.fork()
