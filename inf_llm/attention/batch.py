"""One forward pass, described once, and the attention that each layer runs for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import torch
from torch import Tensor

from ..kernels.backend import TORCH, choose_backend
from ..kernels.pages import Span
from .context_manager import ContextManager
from .mass_lookup import Tally
from .pool import keeps_blocks
from .row_cache import RowCache, Store
from .steps import Step, count_tokens
from .workspace import Workspace


@dataclass
class Batch:
    """Each row's steps cover the last columns of the input; the columns before them are padding.

    With `rows=None` nothing is kept, so a layer can be run again. `upcoming` counts the tokens that later passes of
    the same call will bring, so that the pools grow only once.
    """

    store: Store
    rows: Sequence[RowCache] | None
    steps: Sequence[Sequence[Step]]
    upcoming: int = 0
    workspace: Workspace | None = None
    lengths: list[int] = field(init=False)
    _tallies: list[Tally] = field(init=False)

    def __post_init__(self) -> None:
        self.lengths = [count_tokens(steps) for steps in self.steps]
        self._tallies = [Tally() for _ in self.steps]

    @property
    def longest(self) -> int:
        """An upper bound on the length that a row will reach in this call."""
        return max((row.num_tokens for row in self.rows or ()), default=0) + max(self.lengths) + self.upcoming

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Un-rotated q [B, H, L, D] and k, v [B, G, L, D] -> [B, L, H, D], with zeros at padding."""
        store = self.store if self.rows is not None else Store(self.store.layers, self.store.config)
        rows = self.rows if self.rows is not None else [RowCache(store) for _ in self.steps]
        managers = [row.manager(layer, v.device, v.dtype) for row in rows]
        pool = managers[0].pool
        q, k = (pool.geometry.rope.arrange(x.to(v.dtype)) for x in (q, k))
        with pool.lock:
            if q.shape[2] > 1 and keeps_blocks(pool.config):
                pool.reserve((sum(self.lengths) + self.upcoming) // pool.config.block_size + 2 * len(rows))
            encoded = pool.pages.encode(k, v)
            if self.workspace is not None and self._suits_workspace(q, managers[0]):
                spans = self._advance_all(managers, q, encoded)
                return self.workspace.attend(layer, q, k, v, managers, spans).transpose(1, 2)
            return self._read(managers, q, encoded)

    def _suits_workspace(self, q: Tensor, manager: ContextManager) -> bool:
        config = manager.pool.config
        one_token_each = q.shape[2] == 1 and all(self.lengths)
        plain = not config.uses_far_keys and not torch.is_grad_enabled()
        return one_token_each and plain and choose_backend(config.fattn, q) is TORCH

    def _advance_all(self, managers: list[ContextManager], q: Tensor, encoded: list[Tensor]) -> list[Span]:
        """For a pass in which each row has one step, and no padding."""
        return [
            manager.advance(queries, list(planes), steps[0], tally)
            for manager, queries, planes, steps, tally in zip(
                managers, q, zip(*encoded, strict=True), self.steps, self._tallies, strict=True
            )
        ]

    def _read(self, managers: list[ContextManager], q: Tensor, encoded: list[Tensor]) -> Tensor:
        """Rows take a step each, attend together, and go on to their next."""
        pool = managers[0].pool
        out = q.new_zeros(q.shape[0], q.shape[2], q.shape[1], q.shape[3])
        cursors = [q.shape[2] - length for length in self.lengths]
        for steps in zip_longest(*(manager.pieces(steps) for manager, steps in zip(managers, self.steps, strict=True))):
            places, queries, spans = [], [], []
            for i, step in enumerate(steps):
                if step is not None:
                    columns = slice(cursors[i], cursors[i] + step.size)
                    cursors[i] = columns.stop
                    places.append((i, columns))
                    queries.append(q[i, :, columns])
                    tokens = [plane[i, :, columns] for plane in encoded]
                    spans.append(managers[i].advance(queries[-1], tokens, step, self._tallies[i]))
            if pool.config.uses_far_keys:
                results = [
                    managers[i].attend_far(x, span) for (i, _), x, span in zip(places, queries, spans, strict=True)
                ]
            else:
                pages, resident = pool.fetch(spans)
                results = choose_backend(pool.config.fattn, q).attend_spans(queries, resident, pages, pool.geometry)
            for place, result in zip(places, results, strict=True):
                out[place] = result.transpose(0, 1)
        return out
