"""Tokens that have been read, ready to be continued."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Iterable, Sequence

from torch import Tensor

from ..chat_format.messages import Message
from ..chat_format.prompts import common_start
from ..rows.context_manager import ContextManager
from ..rows.stats import CacheStats
from ..sources.explanation import Explanation


class Context:
    """Made by `GreedySearch.prefill`. Continuing it leaves it unchanged."""

    def __init__(self, history: ContextManager, tokens: Iterable[int] = (), logits: Tensor | None = None) -> None:
        self.history = history
        self.tokens = array("i", tokens)
        self.logits = logits  # For the token after those; None if they were not computed.
        self.messages: Sequence[Message] = ()  # If they are a chat.

    @functools.cached_property
    def ids(self) -> tuple[int, ...]:
        """For users. It takes ten times the memory of `tokens`."""
        return tuple(self.tokens)

    def __len__(self) -> int:
        return len(self.tokens)

    def stats(self) -> CacheStats:
        return self.history.stats()

    def explain(self) -> Explanation:
        return Explanation.of(self.history)

    def head(self, length: int) -> Context:
        """The first `length` tokens; fewer, or none, if the state at that point is gone."""
        if length == len(self):
            return self
        history = self.history.head(length)
        return Context(history, self.tokens[: history.num_tokens])

    def start_for(self, ids: Sequence[int]) -> Context:
        """The part to go on from so as to continue `ids`. Unless it knows what follows, it leaves a token to read."""
        shared = common_start(self.tokens, ids)
        is_ready = shared == len(self) and self.logits is not None
        return self.head(shared if is_ready else min(shared, len(ids) - 1))
