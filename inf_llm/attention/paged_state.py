"""One row in the layers that keep pages: its tokens, and which part of them each step sees."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from ..cache.page_table import PageTable
from ..cache.pool import Pool
from ..kernels.inputs import Inputs
from ..lookup.base import Carried, Lookup, Role, Scope, Span
from ..lookup.mass import DRAWN, TAKEN, MassLookup
from ..lookup.paper import PaperLookup
from ..lookup.stepwise import StepwiseLookup
from ..lookup.user import UserLookup
from ..settings.config import LOOKUPS, AttentionConfig
from .paged_file import Snapshot, block_numbers, export_pages, restore_pages
from .paged_plan import PagedPlan
from .state import Columns, Step, Stored

_LEAST_PART = (
    4  # However much is pinned, one part in this many stays of the window, and of the blocks that a token takes.
)


def _lookup_for(config: AttentionConfig) -> type[Lookup]:
    if config.uses_far_keys:
        return PaperLookup
    return MassLookup if config.lookup in LOOKUPS or config.looks_per_token else UserLookup


class PagedState:
    """A LayerState. Its tokens are sinks, then blocks, then the window; it never sees padding.

    `selection` [layers, G, K] has the slots of the blocks in view. Tensors here are replaced and never changed, so a
    fork shares them.
    """

    def __init__(self, pool: Pool, is_scratch: bool = False) -> None:
        self.table = PageTable(pool, is_scratch)
        self.scope: Scope | None = None
        self.selection: Tensor | None = None
        self.carried: Carried = {}
        config = pool.config
        self._config = config
        self._lookup = _lookup_for(config)
        self._exact_until = 0 if config.uses_far_keys else config.exact_up_to
        if config.type == "origin":
            self._exact_until = sys.maxsize

    @property
    def num_tokens(self) -> int:
        return self.table.length

    @property
    def num_retrieved(self) -> int:
        """Blocks that the latest step attended to."""
        if self.scope and self.scope.first_block:
            return self.scope.count or self.scope.takes
        return min(self._config.blocks_at(self.num_tokens), self._config.topk)

    def selected_blocks(self) -> list[list[list[int]]]:
        """By layer and KV head, the numbers of those that the latest step retrieved."""
        slots = self.carried.get(TAKEN, self.selection)
        if not (self.scope and self.num_retrieved and self.scope.first_block and isinstance(slots, Tensor)):
            return []
        blocks: list[list[list[int]]] = block_numbers(self.table, self.scope, slots).tolist()
        return blocks

    @property
    def drawn(self) -> Tensor | None:
        """A tally of what each block has drawn of the attention of the prompt's last token and of the reply."""
        drawn = self.carried.get(DRAWN)
        return drawn if isinstance(drawn, Tensor) else None

    def count_as_drawn(self, drawn: Tensor) -> None:
        self.carried = {**self.carried, DRAWN: drawn}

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
        cls,
        rows: Sequence[PagedState],
        steps: Sequence[Sequence[Step]],
        columns: Columns,
        upcoming: int,
        inputs: Inputs,
    ) -> Iterator[PagedPlan]:
        with rows[0].table.pool:
            spans = [list(row._spans(i, steps[i], columns.ends[i])) for i, row in enumerate(rows)]
            held = [(row.table, row.selection, row.carried) for row in rows]
            plan = PagedPlan(held, spans, rows[0]._lookup, columns, upcoming, inputs)
            yield plan
            for i, row in enumerate(rows):
                row.selection, row.carried = plan.outcome(i)
                if row.scope:
                    row._drop_blocks(row.scope.first_block)

    def note_copy(self) -> None:
        """Its latest tokens came from elsewhere, and in no step."""
        self._forget_lookups()
        self._drop_blocks(self._config.blocks_at(self.num_tokens - self._config.exc_block_size))

    def _drop_blocks(self, count: int) -> None:
        """Where nothing retrieves them. A few more are kept, so that a prompt can still be cut short near its end."""
        if not (self._config.keeps_blocks or self.table.is_scratch):
            self.table.drop_blocks(count - self._config.reread // self._config.block_size)

    def _forget_lookups(self) -> None:
        self.scope = None
        self.selection = None
        self.carried = {}

    def borrow_blocks(self, lender: PagedState, length: int, count: int) -> None:
        """From now on, retrieve `count` of the blocks within the first `length` tokens of another row."""
        if self._config.topk:
            self.table.lender = lender.table.fork()
            self.table.lender.truncate(length)
            self.table.borrowed = min(count, self.table.lender.num_blocks)
            self.scope = None

    def pin(self, ranges: Sequence[range]) -> bool:
        """From now on, keep in sight the blocks that hold these tokens; False if only the first of them fit."""
        config = self._config
        if not config.looks_per_token:
            return True
        edges = ((each.start - config.n_init, each.stop - config.n_init) for each in ranges if each)
        runs = (range(max(start, 0) // config.block_size, -(-stop // config.block_size)) for start, stop in edges)
        blocks = list(dict.fromkeys(block for run in runs for block in run))
        most = config.topk - _least_taken(config) + _most_cut(config)
        self.table.pinned = sorted(blocks[:most])
        return len(blocks) <= most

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
            self._forget_lookups()

    def export(self) -> dict[int, Stored]:
        return export_pages(self.table, Snapshot(self.scope, self.selection, self.carried))

    def restore(self, layers: Sequence[Stored]) -> None:
        self.scope, self.selection, self.carried = restore_pages(self.table, layers)

    def _spans(self, row: int, steps: Sequence[Step], end_column: int) -> Iterator[Span]:
        """The steps as they run: joined while everything is in view, and causal ones cut where a lookup is due."""
        start, size = self.num_tokens, 0
        joined: list[Step] = []
        for step in steps:
            if not self._is_causal(step) and self._is_exact(start + size - step.lag):
                joined = [Step(size + step.size, Role.BULK, lag=steps[0].lag)]
            elif joined and step.role is joined[-1].role and self._is_causal(step):
                joined[-1] = Step(joined[-1].size + step.size, step.role)
            else:
                joined.append(step)
            size += step.size
        offset = end_column - size - start
        for step in joined:
            stop = start + step.size
            is_causal = self._is_causal(step)
            while start < stop:
                scope, probes = self._scope_at(start, step)
                size = (min(stop, scope.expires) if is_causal else stop) - start
                yield Span(row, self.table, offset + start, start, size, step.role, scope, probes)
                start += size

    def _is_causal(self, step: Step) -> bool:
        """Whether each of its tokens sees what it would in a step of its own."""
        return step.role is Role.CAUSAL or (step.role is Role.QUESTION and self._config.looks_per_token)

    def _scope_at(self, start: int, step: Step) -> tuple[Scope, Sequence[int]]:
        """With the queries that choose its blocks, if it is new and they choose for all."""
        probes: Sequence[int] = ()
        if self._config.looks_per_token and self._is_causal(step) and not self._is_exact(start):
            self.scope = self._own_scope(start)
        elif not (self._is_causal(step) and self.scope and start < self.scope.expires):
            self.scope, probes = self._shared_scope(start, step)
        return self.scope, probes

    def _own_scope(self, start: int) -> Scope:
        """For tokens that each look for themselves. It lasts until a block leaves the window."""
        config, table = self._config, self.table
        size = config.block_size
        if table.lender:
            takes = table.borrowed if start >= config.n_init else 0
            return Scope(table.lender.num_blocks, 0, start + size if takes else max(config.n_init, start + 1), takes)
        # Pinned blocks take the place of those that a token would take, and then of the window's first.
        pinned = len(table.pinned_before(config.blocks_at(start) + _most_cut(config)))
        takes = max(config.topk - pinned, _least_taken(config))
        cut = takes + pinned - config.topk
        expires = start + size - (start - config.n_init - config.n_local) % size
        return Scope(config.blocks_at(start) + cut, 0, expires, takes)

    def _shared_scope(self, start: int, step: Step) -> tuple[Scope, Sequence[int]]:
        config, lender = self._config, self.table.lender
        is_exact = self._is_exact(start - step.lag)
        first_block = lender.num_blocks if lender else max(config.blocks_at(start - step.lag), self.table.dropped)
        count = self.table.borrowed if lender else config.topk
        probes: Sequence[int] = ()
        if is_exact or (not lender and first_block <= count and config.keeps_blocks):
            first_block = 0
        elif config.retrieves and count and start >= config.n_init and issubclass(self._lookup, StepwiseLookup):
            probes = self._lookup.probes(step.role, step.size, config)
        interval = min(config.lookup_interval, config.exc_block_size)
        expires = self._exact_until if is_exact else start + interval
        return Scope(first_block, count if probes else 0, expires), probes

    def _is_exact(self, start: int) -> bool:
        """Whether a step that starts here sees every token at its true distance, and nothing else."""
        return start < self._exact_until and not (self.table.lender or self.table.dropped)


def _least_taken(config: AttentionConfig) -> int:
    return max(config.topk // _LEAST_PART, 1)


def _most_cut(config: AttentionConfig) -> int:
    """The blocks that a window may give up."""
    return (config.n_local - config.n_local // _LEAST_PART) // config.block_size
