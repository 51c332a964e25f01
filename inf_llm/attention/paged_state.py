"""One row in the layers that keep pages: its tokens, and which part of them each step sees."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from ..cache.page_table import PageTable
from ..cache.pool import Pool
from ..config import LOOKUPS, AttentionConfig
from ..kernels.inputs import Inputs
from ..lookup.base import Carried, Lookup, Role, Scope, Span
from ..lookup.mass import MassLookup
from ..lookup.paper import PaperLookup
from ..lookup.user import UserLookup
from .paged_file import Snapshot, export_pages, restore_pages, selected_blocks
from .paged_plan import PagedPlan
from .state import Step, Stored


def _lookup_for(config: AttentionConfig) -> type[Lookup]:
    if config.uses_far_keys:
        return PaperLookup
    return MassLookup if config.lookup in LOOKUPS else UserLookup


class PagedState:
    """A LayerState. Its tokens are sinks, then blocks, then the window; it never sees padding.

    `selection` [layers, G, K] has the slots of the blocks in view. Tensors here are replaced and never changed, so a
    fork shares them.
    """

    def __init__(self, pool: Pool) -> None:
        self.table = PageTable(pool)
        self.scope: Scope | None = None
        self.selection: Tensor | None = None
        self.carried: Carried = {}
        self._probed_at: int | None = None
        config = pool.config
        self._config = config
        self._lookup = _lookup_for(config)
        self._exact_until = 0 if config.uses_far_keys else config.budget + config.block_size
        if config.type == "origin":
            self._exact_until = sys.maxsize

    @property
    def num_tokens(self) -> int:
        return self.table.length

    @property
    def num_retrieved(self) -> int:
        """Blocks that the latest step attended to."""
        if self.scope and self.scope.first_block:
            return self.scope.count
        return min(self._config.blocks_at(self.num_tokens), self._config.topk)

    def selected_blocks(self) -> list[list[list[int]]]:
        """By layer and KV head, the numbers of those that the latest step retrieved."""
        blocks = selected_blocks(self.table, self.scope, self.selection)
        return [] if blocks is None else blocks.tolist()

    @property
    def nbytes(self) -> int:
        return sum(map(self.layer_bytes, self.table.pool.geometries))

    def layer_bytes(self, number: int) -> int:
        pool = self.table.pool
        summaries = self.carried["summaries"][pool.places[number]].nbytes if "summaries" in self.carried else 0
        return summaries + (len(self.table.slots) * pool.layers[number].page_bytes if number in pool.layers else 0)

    @classmethod
    @contextmanager
    def plan(
        cls, rows: Sequence[PagedState], steps: Sequence[Sequence[Step]], width: int, upcoming: int, inputs: Inputs
    ) -> Iterator[PagedPlan]:
        with rows[0].table.pool:
            spans = [
                list(row._spans(i, own, (i + 1) * width)) for i, (row, own) in enumerate(zip(rows, steps, strict=True))
            ]
            held = [(row.table, row.selection, row.carried) for row in rows]
            plan = PagedPlan(held, spans, rows[0]._lookup, width, upcoming, inputs)
            yield plan
            for i, row in enumerate(rows):
                row.selection, row.carried = plan.outcome(i)
                if row.scope and not row._config.keeps_blocks:
                    # A few more are kept, so that a cached prompt can still be cut short near its end.
                    spare = row._config.reread // row._config.block_size
                    row.table.drop_blocks(row.scope.first_block - spare)

    def keys(self, number: int, start: int, stop: int) -> Tensor:
        """A layer's un-rotated keys for these tokens, from all ranks: fp32 [G, T, D]."""
        table = self.table
        first_page, offset = divmod(table.place(start), self._config.block_size)
        with table.pool, torch.no_grad():
            keys = table.pool.layers[number].keys(table.slots[first_page : table.pages_for(stop)])
        return table.pool.geometries[number].ranks.joined(keys[:, offset : offset + stop - start])

    def borrow_blocks(self, lender: PagedState, length: int, count: int) -> None:
        """From now on, retrieve `count` of the blocks within the first `length` tokens of another row."""
        if self._config.topk:
            self.table.lender = lender.table.fork()
            self.table.lender.truncate(length)
            self.table.borrowed = min(count, self.table.lender.num_blocks)
            self.scope = None

    def fork(self) -> PagedState:
        twin = copy.copy(self)
        twin.table = self.table.fork()
        return twin

    def can_truncate(self, length: int) -> bool:
        """False where the state at `length` is gone: blocks were discarded, or summarised with later tokens' help."""
        is_whole = "summaries" not in self.carried and self._config.blocks_at(length) >= self.table.dropped
        return length in (0, self.num_tokens) or (0 < length < self.num_tokens and is_whole)

    def truncate(self, length: int) -> None:
        if length < self.num_tokens:
            self.table.truncate(length)
            self.scope = None
            self.selection = None
            self.carried = {}
            self._probed_at = None

    def export(self) -> dict[int, Stored]:
        return export_pages(self.table, Snapshot(self.scope, self.selection, self.carried, self._probed_at))

    def restore(self, layers: Sequence[Stored]) -> None:
        self.scope, self.selection, self.carried, self._probed_at = restore_pages(self.table, layers)

    def _spans(self, row: int, steps: Sequence[Step], end_column: int) -> Iterator[Span]:
        """The steps as they run: joined while everything is in view, and causal ones cut where a lookup is due."""
        start, size = self.num_tokens, 0
        joined: list[Step] = []
        for step in steps:
            if step.role is not Role.CAUSAL and self._is_exact(start + size - step.lag):
                joined = [Step(size + step.size, Role.BULK, lag=steps[0].lag)]
            elif joined and step.role is joined[-1].role is Role.CAUSAL:
                joined[-1] = Step(joined[-1].size + step.size, Role.CAUSAL)
            else:
                joined.append(step)
            size += step.size
        offset = end_column - size - start
        for step in joined:
            stop = start + step.size
            is_causal = step.role is Role.CAUSAL
            while start < stop:
                if is_causal and self.scope and start < self.scope.expires:
                    span = Span(row, self.table, offset + start, start, stop - start, self.scope)
                else:
                    span = self._open_scope(row, offset + start, start, step)
                size = min(stop, span.scope.expires) - start
                if is_causal and span.size != size:
                    span = replace(span, size=size)
                start += span.size
                yield span

    def _open_scope(self, row: int, column: int, start: int, step: Step) -> Span:
        config, lender = self._config, self.table.lender
        is_exact = self._is_exact(start - step.lag)
        first_block = lender.num_blocks if lender else max(config.blocks_at(start - step.lag), self.table.dropped)
        count = self.table.borrowed if lender else config.topk
        probes: Sequence[int] = ()
        age = None
        if step.opens_prompt or step.role is Role.BULK:
            self._probed_at = None
        if is_exact or (not lender and first_block <= count and config.keeps_blocks):
            first_block = 0
        elif config.retrieves and count and start >= config.n_init:
            probes = self._lookup.probes(step.role, step.size, config)
        if step.stride > 1:
            probes = tuple(probes[(len(probes) - 1) % step.stride :: step.stride])
        if probes:
            age = None if self._probed_at is None else start + probes[-1] - self._probed_at
            self._probed_at = None if step.role is Role.BULK else start + probes[-1]
        interval = min(config.lookup_interval, config.exc_block_size)
        expires = self._exact_until if is_exact else start + interval
        self.scope = Scope(first_block, count if probes else 0, expires)
        return Span(row, self.table, column, start, step.size, self.scope, probes, age)

    def _is_exact(self, start: int) -> bool:
        """Whether a step that starts here sees every token at its true distance, and nothing else."""
        return start < self._exact_until and not (self.table.lender or self.table.dropped)
