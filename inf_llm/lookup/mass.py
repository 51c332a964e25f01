"""The default lookup: each token attends to the blocks that would draw most of its own attention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..cache.layer import PagedLayer
from ..kernels.backend import Backend, choose_backend
from ..kernels.choice import Stored
from ..kernels.inputs import Gaps, Inputs
from ..kernels.pages import Blocks, Spans
from ..kernels.spans import Partial
from ..settings.config import USER_LOOKUPS
from .base import Carried, Lookup, Role, Span, Wave
from .per_token import TokenLookup, choose_by
from .tally import tallied

# What a row carries: the slots [layers, G, K] that its last token took, and a tally of the scores that its blocks have
# had from its prompt's last token and its reply.
TAKEN = "taken"
DRAWN = "drawn"

_PASSED_PART = 4  # One in this many places of a shortlist goes to the best blocks of earlier layers.


class MassLookup(Lookup):
    def __init__(self, carried: Sequence[Carried], waves: Sequence[Wave], inputs: Inputs) -> None:
        self._carried = carried
        last = {span.row: span for wave in waves for span in wave.members[: wave.count]}
        self._choices = {
            wave: _Choices(wave, last, inputs) for wave in waves if any(span.scope.takes for span in wave.members)
        }

    def attend(self, layer: PagedLayer, q: Tensor, wave: Wave) -> Tensor:
        if wave not in self._choices:
            return super().attend(layer, q, wave)
        choices = self._choices[wave]
        backend = choose_backend(layer.config.fattn, q)
        near = backend.attend_near(q, wave.table_in(layer), wave.spans, layer.pages, layer.geometry)
        if layer.sink_logits is not None:
            near = near.with_sinks(layer.sink_logits)
        taken = choices.make(layer, backend, q, near.lse)
        if layer.overflow:
            return _through_frames(backend, layer, q, taken, choices, near).to(q.dtype)
        return backend.attend_far(q, taken, choices.far, layer.pages, layer.geometry, near).to(q.dtype)

    def carried(self, row: int) -> Carried:
        for choices in self._choices.values():
            if row in choices.watchers:
                return choices.carried(row, self._carried[row].get(DRAWN))
        return self._carried[row]


class _Choices:
    """What all layers need for the lookups of one wave. A row's `last` token in the pass is the one that watches."""

    def __init__(self, wave: Wave, last: dict[int, Span], inputs: Inputs) -> None:
        members = wave.members
        pool = members[0].table.pool
        config = pool.config
        self._users: TokenLookup | None = USER_LOOKUPS[config.lookup]() if config.lookup in USER_LOOKUPS else None
        rows = {span.row: span.table for span in members}
        places = {row: place for place, row in enumerate(rows)}
        self.watchers: dict[int, tuple[int, int, Span]] = {}  # By row: its place, its last token and span.
        self.rows = len(rows)
        tokens: list[tuple[int, int, int, int]] = []
        distances: list[int] = []
        lasts = [0] * inputs.rows(len(rows))
        for span, length in zip(members, wave.lengths, strict=True):
            scope, place = span.scope, places[span.row]
            tokens += [(place, scope.first_block if scope.takes else 0, scope.takes, 0)] * span.size
            in_window = length - span.front
            distances += range(in_window - span.size + 1, in_window + 1) if scope.takes else [1] * span.size
            if scope.takes and span is last[span.row]:
                tokens[-1] = (*tokens[-1][:3], span.table.num_stored)
                lasts[place] = len(tokens) - 1
                self.watchers[span.row] = place, lasts[place], span

        # For a recorded step no size may depend on what the rows hold just now.
        most_taken = config.topk if inputs.is_padded else max(span.scope.takes for span in members)
        slots = _block_table([table.choosable() for table in rows.values()], most_taken, inputs)
        most_watched = config.n_local // config.block_size + 2
        shortlist = config.shortlist or slots.shape[1]
        self._blocks = Blocks(slots, inputs.add(tokens), most_taken, most_watched, shortlist, shortlist // _PASSED_PART)
        lengths = [takes * config.block_size for _, _, takes, _ in tokens]
        gaps = Gaps(lengths, distances, config.reach)
        self.far = inputs.spans([1] * len(tokens), lengths, 0, most_taken * config.block_size, gaps)

        self._lasts = inputs.add(lasts)
        shape = len(pool.geometries), len(lasts), next(iter(pool.geometries.values())).kv_heads, most_taken
        self._taken = inputs.add(torch.zeros(shape, dtype=torch.long, device=inputs.device))
        self._scores = inputs.add(torch.zeros(len(tokens), slots.shape[1], dtype=torch.float32, device=inputs.device))
        # By layer, what it was given: it may run again for its gradients.
        self._earlier: dict[int, Tensor] | None = {} if torch.is_grad_enabled() else None

    def make(self, layer: PagedLayer, backend: Backend, q: Tensor, near: Tensor) -> Tensor:
        """The slots [T, G, K] that the tokens take in this layer."""
        earlier = self._scores.to(q.device)
        if self._earlier is not None:
            earlier = self._earlier.setdefault(layer.place, earlier.clone())
        if self._users:
            taken, scores = choose_by(self._users, layer, q, near, self._blocks)
        else:
            stored = Stored(layer.index or layer.pages, layer.moments, layer.geometry, layer.config.n_local)
            taken, scores = backend.choose_blocks(q, near, earlier, self._blocks, stored)
        self._scores += layer.geometry.ranks.sum(scores).to(self._scores.device)
        torch.index_select(taken.to(self._taken.device), 0, self._lasts, out=self._taken[layer.place])
        return taken

    def carried(self, row: int, earlier: Tensor | Sequence[Tensor] | None) -> Carried:
        """A prompt's end starts the tally afresh, and each token of the reply adds its own."""
        place, token, span = self.watchers[row]
        so_far = earlier if span.role is Role.CAUSAL and isinstance(earlier, Tensor) else None
        drawn = tallied(self._scores[token, : span.table.num_stored], so_far)
        return {TAKEN: self._taken[:, place, :, : span.scope.takes].clone(), DRAWN: drawn}


def _block_table(rows: Sequence[list[int]], least_width: int, inputs: Inputs) -> Tensor:
    width = inputs.width(max(least_width, *map(len, rows)), 256)
    padding: list[list[int]] = [[]] * (inputs.rows(len(rows)) - len(rows))
    return inputs.add([row + [-1] * (width - len(row)) for row in (*rows, *padding)])


def _through_frames(
    backend: Backend, layer: PagedLayer, q: Tensor, taken: Tensor, choices: _Choices, near: Partial
) -> Tensor:
    """As few tokens at a time as a decoding step has, so that their blocks fit the device."""
    far: Spans = choices.far
    outputs = []
    for first in range(0, len(q), choices.rows):
        own = slice(first, first + choices.rows)
        extents = far.extents[own].clone()
        extents[:, 0] -= first
        spans = replace(far, sizes=far.sizes[own], lengths=far.lengths[own], extents=extents, memo={})
        seen = Partial(near.out[own], near.lse[own])
        if backend.collect and layer.overflow and layer.reads_the_host:
            table, pages = backend.collect(taken[own], layer.overflow.scattered)
        else:
            table, pages = layer.fetch(taken[own]), layer.pages
        outputs.append(backend.attend_far(q[own], table, spans, pages, layer.geometry, seen))
    return torch.cat(outputs)
