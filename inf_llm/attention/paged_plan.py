"""One pass in the layers that keep pages. Planned once, it lets a layer write, look up and attend."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, zip_longest

import torch
from torch import Tensor

from ..cache.layer import PagedLayer, Writes
from ..cache.page_table import PageTable, extend
from ..cache.pool import Pool
from ..kernels.inputs import Inputs
from ..kernels.pages import to_device
from ..lookup.base import Ballot, Lookup, Notes, Span

_BLOCKS_PER_WAVE, _SPANS_PER_WAVE = 2**14, 32  # For one row. They bound the memory of a lookup's scores.


class PagedPlan:
    """Each row brings its page table, selection and notes."""

    def __init__(
        self,
        rows: Sequence[tuple[PageTable, Tensor | None, Notes]],
        spans: Sequence[Sequence[Span]],
        lookup: type[Lookup],
        width: int,
        upcoming: int,
        inputs: Inputs,
    ) -> None:
        tables, self._selections, notes = zip(*rows, strict=True)
        self._owners: dict[int, PagedLayer] = {}
        self._pool, self._columns = tables[0].pool, inputs.rows(len(rows)) * width
        places = extend(tables, [sum([span.size for span in own]) for own in spans], upcoming)
        self._writes = _writes(places, width, self._pool, inputs)
        self._waves = [_Wave(runs, self._selections, self._columns, inputs) for runs in _waves(spans, self._pool)]
        self._lookup = lookup(notes, [ballot for wave in self._waves for ballot in wave.ballots], inputs)
        self._last = {span.row: (wave, i) for wave in self._waves for i, span in enumerate(wave.members) if span.voters}

    def attend(self, number: int, q: Tensor, k: Tensor, v: Tensor, sink_logits: Tensor | None) -> Tensor:
        """Un-rotated q [B, H, L, D] and k, v [B, G, L, D] -> [B, L, H, D], with zeros at padding."""
        geometry = self._pool.geometries[number]
        if geometry.owner is None:
            layer, k = self._pool.layer(number, v.device, v.dtype), geometry.rope.arrange(k.to(v.dtype))
            layer.write(self._writes, layer.pages.encode(*[x.transpose(0, 1).flatten(1, 2) for x in (k, v)]))
            if number in self._pool.owners:
                self._owners[number] = layer
        else:
            layer = self._owners[geometry.owner].shared_with(self._pool.places[number], geometry)
        layer.sink_logits = None if sink_logits is None else sink_logits.to(layer.device, torch.float32)
        queries = geometry.rope.arrange(q.to(layer.device, layer.dtype)).transpose(1, 2)
        out = self._attend(layer, queries.flatten(0, 1)).reshape(queries.shape).to(q.device)
        return geometry.rope.restore_order(out) if geometry.is_latent else out

    def positions(self) -> list[int]:
        """Each column's position among the keys that it sees."""
        positions = [0] * self._columns
        for wave in self._waves:
            for span, length in zip(wave.members, wave.lengths, strict=True):
                positions[span.column : span.column + span.size] = range(length - span.size, length)
        return positions

    def _attend(self, layer: PagedLayer, q: Tensor) -> Tensor:
        out, ballots = None, 0
        for wave in self._waves:
            table = wave.tables[layer.place]
            for electing, selected in wave.targets:
                with torch.no_grad():
                    table[electing, :, selected] = self._lookup.elect(layer, ballots, q).to(table.device)
                ballots += 1
            columns = None if wave.columns is None else wave.columns.to(q.device)
            own = q if columns is None else q.index_select(0, columns)
            result = self._lookup.attend(layer, own, layer.fetch(table, wave.label), wave.spans, wave.members)
            if columns is None:
                return result
            out = (torch.zeros_like(q) if out is None else out).index_put_((columns,), result)
        return torch.zeros_like(q) if out is None else out

    def outcome(self, row: int) -> tuple[Tensor | None, Notes]:
        """A row's selection and notes, after the last layer."""
        if row not in self._last:
            return self._selections[row], self._lookup.notes(row)
        wave, i = self._last[row]
        return wave.tables[:, i, :, _selected(wave.members[i])].clone(), self._lookup.notes(row)


class _Wave:
    """Spans that look up together and then attend together. `tables` [layers, E, G or 1, P] has their slots."""

    def __init__(self, runs: list[list[Span]], selections: Sequence[Tensor | None], width: int, inputs: Inputs) -> None:
        self.members = members = [span for run in runs for span in run]
        if inputs.is_padded:
            members += [replace(members[0], voters=(), column=column) for column in range(len(members), width)]
        first, config = members[0].table, members[0].table.pool.config
        layers, size = list(first.pool.geometries.values()), config.block_size
        columns = [column for span in members for column in range(span.column, span.column + span.size)]
        self.columns = None if columns == list(range(width)) else inputs.add(columns)

        slots, self.lengths = zip(*[span.keys(span.size - 1, span.scope.count) for span in members], strict=True)
        self.label = [(span.scope, own[-1]) for span, own in zip(members, slots, strict=True)]
        tables, counts = inputs.table(slots), sorted({span.scope.count for span in members} - {0})
        if counts:
            tables = tables.repeat(len(layers), 1, layers[0].kv_heads, 1)
        for count in counts:
            held = {i: selections[s.row] for i, s in enumerate(members) if s.scope.count == count and not s.voters}
            if kept := {i: x for i, x in held.items() if x is not None and x.shape[-1] == count}:
                places = to_device(list(kept), inputs.device)
                tables[:, places, :, _selected(members[min(kept)])] = torch.stack(list(kept.values()), 1)
        self.tables = inputs.add(tables).expand(len(layers), -1, -1, -1)
        self.spans = inputs.spans([span.size for span in members], list(self.lengths), first.skip, tables, size)

        place = {span.column: i for i, span in enumerate(members)}
        self.ballots = [ballot for count in counts if (ballot := _ballot(runs, count, inputs))]
        inputs.keys += [ballot[0][0].scope.count for ballot in self.ballots]
        self.targets = [
            (inputs.add([place[span.column] for run in ballot for span in run]), _selected(ballot[0][0]))
            for ballot in self.ballots
        ]


def _selected(span: Span) -> slice:
    """Where its elected blocks are in its table."""
    return slice(span.table.sink_pages, span.table.sink_pages + span.scope.count)


def _waves(spans: Sequence[Sequence[Span]], pool: Pool) -> Iterator[list[list[Span]]]:
    """Each wave has some rows' next spans. A row's elections stay in order, and a wave's have the same voters."""

    def voters(span: Span) -> Sequence[int]:
        return span.voters or range(1)

    def runs(own: Sequence[Span]) -> list[list[Span]]:
        # Ranks must hold the same waves, though one's device may be full before another's.
        if len(own) <= 1 or pool.resident is not None or pool.config.uses_far_keys or pool.is_split:
            return [[span] for span in own]
        work = max(span.scope.first_block * len(span.voters) for span in own)
        most, alike = (
            min(_BLOCKS_PER_WAVE // (work + 1) + 1, _SPANS_PER_WAVE),
            [list(g) for _, g in groupby(own, voters)],
        )
        return [group[i : i + most] for group in alike for i in range(0, len(group), most)]

    for turn in zip_longest(*map(runs, spans)):
        by_voters = defaultdict(list)
        for run in filter(None, turn):
            by_voters[voters(run[0])].append(run)
        yield from by_voters.values()


def _ballot(runs: list[list[Span]], count: int, inputs: Inputs) -> Ballot:
    """The runs' elections, made a rectangle by holding some again, which changes nothing."""
    ballot = [
        own for own in ([span for span in run if span.voters and span.scope.count == count] for run in runs) if own
    ]
    if not ballot:
        return ballot
    most = max(map(len, ballot))
    ballot = [own + [replace(own[-1], age=0) for _ in range(most - len(own))] for own in ballot]
    return ballot + ballot[:1] * (inputs.rows(len(ballot)) - len(ballot))


def _writes(places: list[list[int]], width: int, pool: Pool, inputs: Inputs) -> Writes:
    size, rows = pool.config.block_size, inputs.rows(len(places))
    columns = [place for own in places + [[]] * (rows - len(places)) for place in [0] * (width - len(own)) + own]
    filled = [place // size for own in places for place in own if place % size == size - 1] if pool.is_indexed else []
    filled += filled[:1] * (rows - len(filled)) * inputs.is_padded
    touched = list({place // size: None for place in columns})
    continued = {own[0] // size for own in places if own and own[0] % size}
    return Writes(inputs.add(columns), touched, continued, inputs.add(filled) if filled else None)
