"""What one row remembers in one layer, and which part of it each step sees."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..config import require_count
from ..kernels.pages import Span
from .far_keys import Summaries, attend_far
from .mass_lookup import Tally, Votes, cast_votes, elect
from .page_table import PageTable
from .pool import Pool, keeps_blocks
from .steps import Role, Step

_PLANES = ("keys", "values", "key_scales", "value_scales")


@dataclass(frozen=True, eq=False)
class View:
    """A step sees the sinks, `blocks` [G, K], and all tokens from `first_block` on.

    Causal steps keep the view until the row is `expires` tokens long.
    """

    first_block: int
    blocks: Tensor | None
    expires: int


class ContextManager:
    """The keys and values of one batch row in one layer. It never sees padding.

    Its tokens are sinks, then blocks, then the window. Tensors that it holds are replaced and never changed, so a
    fork shares them.
    """

    def __init__(self, pool: Pool, layer: int) -> None:
        self.pool = pool
        self._config = pool.config
        self._layer = layer
        self._table = PageTable(pool)
        self.view: View | None = None
        self._votes: Votes | None = None
        self._summaries = Summaries.empty(pool) if self._config.uses_far_keys and self._config.topk else None

    @property
    def num_tokens(self) -> int:
        """Tokens read so far."""
        return self._table.length

    @property
    def num_blocks(self) -> int:
        """Blocks stored outside the window."""
        return self._blocks_at(self.num_tokens) if self._config.topk else 0

    @property
    def num_retrieved(self) -> int:
        """Blocks that the latest step attended to."""
        if self.view is None or self.view.first_block == 0:
            return min(self.num_blocks, self._config.topk)
        return 0 if self.view.blocks is None else self.view.blocks.shape[1]

    @property
    def nbytes(self) -> int:
        """Stored keys, values and index, counting in full the pages shared with forks."""
        summaries = self._summaries.blocks.nbytes if self._summaries else 0
        return len(self._table.pages) * self.pool.page_bytes + summaries

    def fork(self) -> ContextManager:
        """An independent copy that shares every finished page."""
        twin = copy.copy(self)
        with self.pool.lock:
            twin._table = self._table.fork()
        twin.view = self.view and replace(self.view)  # A view's identity tells a workspace whose keys it holds.
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> ContextManager:
        return self.fork()

    def can_truncate(self, length: int) -> bool:
        """False where the state at `length` is gone: blocks were discarded, or summarised with later tokens' help."""
        if length in (0, self.num_tokens):
            return True
        return 0 < length < self.num_tokens and not self._summaries and self._blocks_at(length) >= self._table.dropped

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens."""
        if not self.can_truncate(length):
            raise ValueError(f"cannot truncate these {self.num_tokens} tokens to {length}; read them again instead")
        if length == 0:
            vars(self).update(vars(ContextManager(self.pool, self._layer)))
        elif length < self.num_tokens:
            with self.pool.lock:
                self._table.truncate(length)
            self.view = self._votes = None

    def export(self) -> tuple[dict[str, Tensor], dict[str, int]]:
        """The whole state, as host tensors and numbers."""
        with self.pool.lock:
            tensors: dict[str, Tensor | None] = dict(zip(_PLANES, self._table.export(), strict=False))
        numbers = {"dropped": self._table.dropped}
        if self._votes:
            tensors["votes"], numbers["voted_at"] = self._votes.blocks, self._votes.position
        if self.view:
            numbers |= {"first_block": self.view.first_block, "expires": self.view.expires}
            tensors["blocks"] = self.view.blocks
        if self._summaries:
            tensors |= {"summaries": self._summaries.blocks, "received": self._summaries.received}
        return {name: x.cpu().contiguous() for name, x in tensors.items() if x is not None}, numbers

    def restore(self, tensors: Mapping[str, Tensor], numbers: Mapping[str, int]) -> None:
        """Give an empty manager an exported state. Raises ValueError or KeyError if that does not hang together."""
        for name, number in numbers.items():
            require_count(name, number, 0)
        with self.pool.lock:
            self._table.restore([tensors[name] for name in _PLANES[: len(self.pool.pages.planes)]], numbers["dropped"])
        rest = {name: x.to(self.pool.device) for name, x in tensors.items() if name not in _PLANES}
        self._votes = Votes(rest["votes"], numbers["voted_at"]) if "votes" in rest else None
        if "expires" in numbers:
            self.view = View(numbers["first_block"], rest.get("blocks"), numbers["expires"])
        if self._summaries:
            self._summaries = Summaries(rest["summaries"], rest["received"])
        self._check_restored(rest)

    def _check_restored(self, tensors: Mapping[str, Tensor]) -> None:
        """The Triton kernels would follow a wrong block number out of their pool."""
        config, geometry, num_blocks = self._config, self.pool.geometry, self.num_blocks
        first_block = self.view.first_block if self.view else self._table.dropped
        dropped = 0 if keeps_blocks(config) else first_block
        if not 0 <= self._table.dropped <= dropped <= first_block <= self._blocks_at(self.num_tokens):
            raise ValueError("the window lies outside the stored tokens")
        loose = max(self.num_tokens - config.n_init - num_blocks * config.block_size, 0)
        expected = {
            "blocks": ((geometry.kv_heads, config.topk), torch.long),
            "votes": ((geometry.kv_heads, first_block), torch.float32),
            "summaries": ((geometry.heads, num_blocks, geometry.head_dim), self.pool.dtype),
            "received": ((geometry.heads, loose), torch.float32),
        }
        for name, x in tensors.items():
            if (x.shape, x.dtype) != expected[name] or (name == "blocks" and not 0 <= x.min() <= x.max() < first_block):
                raise ValueError(f"its {name} do not fit the stored tokens")

    def pieces(self, steps: Sequence[Step]) -> Iterator[Step]:
        """The steps as they run: joined while everything is in view, and causal ones cut where a lookup is due.

        Each piece must be read before the next is drawn.
        """
        joined = size = 0
        for step in steps:
            if step.role is Role.CAUSAL or self.num_tokens + size >= self._exact_until:
                break
            joined, size = joined + 1, size + step.size
        if joined:
            yield Step(size, Role.BULK)
        for step in steps[joined:]:
            if step.role is not Role.CAUSAL:
                yield step
                continue
            stop = self.num_tokens + step.size
            while self.num_tokens < stop:
                until = self.view.expires if self.view and self._keeps_view() else self._expiry(self.num_tokens)
                yield Step(min(stop, until) - self.num_tokens, Role.CAUSAL)

    def advance(self, q: Tensor, encoded: list[Tensor], step: Step, tally: Tally) -> Span:
        """Store a step's tokens and choose what its queries [H, L, D] attend to."""
        start, keeps_view = self.num_tokens, step.role is Role.CAUSAL and self._keeps_view()
        if not keeps_view and not keeps_blocks(self._config):
            self._table.drop_blocks(self._blocks_at(start))
        self._table.append(encoded)
        if self.view is None or not keeps_view:
            with torch.no_grad():
                self.view = View(*self._look_up(q, step, start, tally), self._expiry(start))
        return self._table.span(self.view.first_block, self.view.blocks)

    def _look_up(self, q: Tensor, step: Step, start: int, tally: Tally) -> tuple[int, Tensor | None]:
        config, num_blocks = self._config, self._blocks_at(start)
        if step.opens_prompt or step.role is Role.BULK:
            self._votes = None
        if num_blocks <= config.topk or config.type == "origin":
            return 0, None
        if self._summaries:
            return num_blocks, self._summaries.select(q[:, :1] if step.role is Role.CAUSAL else q, self.pool)
        if config.topk == 0 or (step.role is Role.BULK and config.bulk_probes == 0):
            return num_blocks, None
        votes = cast_votes(self._table, q, step.role, num_blocks, self._votes)
        self._votes = None if step.role is Role.BULK else votes
        return num_blocks, elect(votes.blocks + tally.add(start, self._layer, votes.blocks.mean(0)), config.topk)

    def attend_far(self, q: Tensor, span: Span) -> Tensor:
        """Attend as the paper does, and keep its block summaries up to date."""
        config = self._config
        out, keys, received = attend_far(q, span, self.pool, None if self._summaries else config.n_init)
        if self._summaries:
            loose = max(self.num_tokens - config.n_init - self._summaries.blocks.shape[1] * config.block_size, 0)
            tail = slice(span.length - loose, None)
            self._summaries = self._summaries.after_step(keys[:, tail], received[:, tail], self.num_blocks, self.pool)
        return out

    def _blocks_at(self, length: int) -> int:
        """Whole blocks that have left the window of a row this long."""
        return max(length - self._config.n_init - self._config.n_local, 0) // self._config.block_size

    @property
    def _exact_until(self) -> int:
        """A step that starts before this sees every token at its true distance."""
        if self._config.type == "origin":
            return sys.maxsize
        return 0 if self._config.uses_far_keys else self._config.budget + self._config.block_size

    def _expiry(self, start: int) -> int:
        if start < self._exact_until:
            return self._exact_until
        return start + min(self._config.lookup_interval, self._config.exc_block_size)

    def _keeps_view(self) -> bool:
        return self.view is not None and self.num_tokens < self.view.expires
