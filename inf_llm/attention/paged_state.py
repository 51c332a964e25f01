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
from ..config import LOOKUPS
from ..kernels.inputs import Inputs
from ..lookup.base import Lookup, Notes, Role, Span, View
from ..lookup.mass import MassLookup
from ..lookup.paper import PaperLookup
from ..lookup.user import UserLookup
from .paged_file import Snapshot, export_pages, restore_pages, selected_blocks
from .paged_plan import PagedPlan
from .state import Step, Stored


class PagedState:
    """A LayerState. Its tokens are sinks, then blocks, then the window; it never sees padding.

    `selection` [layers, G, K] has the slots of the blocks in view. Tensors here are replaced and never changed, so a
    fork shares them.
    """

    def __init__(self, pool: Pool) -> None:
        self.table = PageTable(pool)
        self.view: View | None = None
        self.selection: Tensor | None = None
        self.notes: Notes = {}
        self._voted_at: int | None = None
        self._config = config = pool.config
        self._indexed = 0 if config.topk else sys.maxsize  # Later blocks are not let go before their keys are taken.
        self._lookup: type[Lookup] = (
            PaperLookup if config.uses_far_keys else MassLookup if config.lookup in LOOKUPS else UserLookup
        )
        self._exact_until = 0 if config.uses_far_keys else config.budget + config.block_size
        if config.type == "origin":
            self._exact_until = sys.maxsize

    @property
    def num_tokens(self) -> int:
        return self.table.length

    def blocks(self) -> tuple[int, int]:
        """Blocks stored outside the window, and blocks that the latest step attended to."""
        topk = self._config.topk
        stored = self._config.blocks_at(self.num_tokens) if topk else 0
        return stored, self.view.count if self.view and self.view.first_block else min(stored, topk)

    def selected_blocks(self) -> list[list[list[int]]]:
        """By layer and KV head, the numbers of those that the latest step retrieved."""
        blocks = selected_blocks(self.table, self.view, self.selection)
        return [] if blocks is None else blocks.tolist()

    @property
    def nbytes(self) -> int:
        return sum(map(self.layer_bytes, self.table.pool.geometries))

    def layer_bytes(self, number: int) -> int:
        pool = self.table.pool
        summaries = self.notes["summaries"][pool.places[number]].nbytes if "summaries" in self.notes else 0
        pages = len(self.table.slots) + len(self.table.passages.slots if self.table.passages else ())
        return summaries + (pages * pool.layers[number].page_bytes if number in pool.layers else 0)

    @classmethod
    @contextmanager
    def plan(
        cls, rows: Sequence[PagedState], steps: Sequence[Sequence[Step]], width: int, upcoming: int, inputs: Inputs
    ) -> Iterator[PagedPlan]:
        with rows[0].table.pool:
            spans = [
                list(row._spans(i, own, (i + 1) * width)) for i, (row, own) in enumerate(zip(rows, steps, strict=True))
            ]
            held = [(row.table, row.selection, row.notes) for row in rows]
            plan = PagedPlan(held, spans, rows[0]._lookup, width, upcoming, inputs)
            yield plan
            for i, row in enumerate(rows):
                row.selection, row.notes = plan.outcome(i)
                if row.view and not row._config.keeps_blocks:
                    # A prompt's last tokens may have to be read again, after its passages.
                    row.table.drop_blocks(min(row.view.first_block - row._config.passage_pages, row._indexed))

    def keys(self, number: int, start: int, stop: int) -> Tensor:
        """A layer's un-rotated keys for these blocks, fp32 [G, T, D]."""
        with self.table.pool, torch.no_grad():
            return self.table.pool.layers[number].keys(self.table.blocks(stop, start))

    def mark_indexed(self, blocks: int) -> None:
        """The transcript has what it needs of the first `blocks`."""
        self._indexed = blocks if self._config.topk else sys.maxsize

    def forget_passages(self) -> None:
        if self.table.passages:
            self.table.passages = self.view = None

    def fork(self) -> PagedState:
        twin = copy.copy(self)
        twin.table = self.table.fork()
        return twin

    def can_truncate(self, length: int) -> bool:
        """False where the state at `length` is gone: blocks were discarded, or summarised with later tokens' help."""
        is_whole = "summaries" not in self.notes and self._config.blocks_at(length) >= self.table.dropped
        return length in (0, self.num_tokens) or (0 < length < self.num_tokens and is_whole)

    def truncate(self, length: int) -> None:
        if length < self.num_tokens:
            self.table.truncate(length)
            self.view, self.selection, self.notes, self._voted_at = None, None, {}, None

    def rewind(self, length: int) -> None:
        self.forget_passages()
        self.truncate(length)

    def export(self) -> dict[int, Stored]:
        return export_pages(self.table, Snapshot(self.view, self.selection, self.notes, self._voted_at))

    def restore(self, layers: Sequence[Stored]) -> None:
        self.view, self.selection, self.notes, self._voted_at = restore_pages(self.table, layers)

    def _spans(self, row: int, steps: Sequence[Step], end_column: int) -> Iterator[Span]:
        """The steps as they run: joined while everything is in view, and causal ones cut where a lookup is due."""
        if steps and steps[0].role is Role.PASSAGE:
            yield from self._passage_spans(row, steps, end_column)
            return
        start, size = self.num_tokens, 0
        joined: list[Step] = []
        for step in steps:
            if step.role is not Role.CAUSAL and self._is_exact(start + size):
                joined = [Step(size + step.size, Role.BULK)]
            elif joined and step.role is joined[-1].role is Role.CAUSAL:
                joined[-1] = Step(joined[-1].size + step.size, Role.CAUSAL)
            else:
                joined.append(step)
            size += step.size
        offset = end_column - size - start
        for step in joined:
            stop, is_causal = start + step.size, step.role is Role.CAUSAL
            while start < stop:
                if is_causal and self.view and start < self.view.expires:
                    span = Span(row, self.table, offset + start, start, stop - start, self.view)
                else:
                    span = self._open_view(row, offset + start, start, step)
                if is_causal and span.size != (size := min(stop, span.view.expires) - start):
                    span = replace(span, size=size)
                start += span.size
                yield span

    def _passage_spans(self, row: int, steps: Sequence[Step], end_column: int) -> Iterator[Span]:
        """They see the sinks, the window and each other."""
        if self.table.passages is None:
            self.table.passages, self.table.cut = PageTable(self.table.pool, has_sinks=False), self.num_tokens
        self.view = view = View(self._first_block(self.num_tokens), 0, 0)
        start, column = self.table.passages.length, end_column - sum(step.size for step in steps)
        for step in steps:
            yield Span(row, self.table, column, start, step.size, view, is_passage=True)
            start, column = start + step.size, column + step.size

    def _open_view(self, row: int, column: int, start: int, step: Step) -> Span:
        voters: Sequence[int] = ()
        config, age, first_block = self._config, None, self._first_block(start)
        if step.opens_prompt or step.role is Role.BULK:
            self._voted_at = None
        count = config.topk - config.passage_pages * bool(self.table.passages)
        if self._is_exact(start) or (first_block <= count and config.keeps_blocks):
            first_block = 0
        elif config.retrieves and count and (voters := self._lookup.voters(step.role, step.size, config)):
            age = None if self._voted_at is None else start + voters[-1] - self._voted_at
            self._voted_at = None if step.role is Role.BULK else start + voters[-1]
        interval = min(config.lookup_interval, config.exc_block_size)
        self.view = View(
            first_block, count * bool(voters), self._exact_until if self._is_exact(start) else start + interval
        )
        return Span(row, self.table, column, start, step.size, self.view, voters, age)

    def _first_block(self, start: int) -> int:
        return max(self._config.blocks_at(start), self.table.dropped)

    def _is_exact(self, start: int) -> bool:
        """Whether a step that starts here sees every token at its true distance."""
        return start < self._exact_until and not (self.table.passages or self.table.dropped)
