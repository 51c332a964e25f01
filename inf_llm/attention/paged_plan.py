"""One pass in the layers that keep pages. Planned once, it lets a layer write, look up and attend."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, zip_longest

import torch
from torch import Tensor

from ..cache.layer import PagedLayer, Writes
from ..cache.page_table import PageTable, extend
from ..cache.pool import Pool
from ..kernels.inputs import Gaps, Inputs
from ..kernels.pages import to_device
from ..lookup.base import Carried, Lookup, Span, Wave
from ..lookup.stepwise import selected
from .state import Columns

_SPANS_PER_WAVE = 32  # Of one row.


class PagedPlan:
    """Each row brings its page table, its selection, and what its lookup carries."""

    def __init__(
        self,
        rows: Sequence[tuple[PageTable, Tensor | None, Carried]],
        spans: Sequence[Sequence[Span]],
        lookup: type[Lookup],
        columns: Columns,
        upcoming: int,
        inputs: Inputs,
    ) -> None:
        tables, self._selections, carried = zip(*rows, strict=True)
        self._owners: dict[int, PagedLayer] = {}
        self._pool = tables[0].pool
        self._columns = columns.count
        places = extend(tables, [sum([span.size for span in own]) for own in spans], upcoming)
        self._writes = _writes(tables, places, columns, inputs)
        self._waves = [_wave(own, self._selections, self._columns, inputs) for own in _waves(spans, self._pool)]
        self._lookup = lookup(carried, self._waves, inputs)
        self._last = {span.row: (wave, i) for wave in self._waves for i, span in enumerate(wave.members) if span.probes}

    def attend(self, number: int, q: Tensor, k: Tensor, v: Tensor, sink_logits: Tensor | None) -> Tensor:
        """Un-rotated q [B, H, L, D] and k, v [B, G, L, D] -> [B, L, H, D], with zeros at padding."""
        geometry = self._pool.geometries[number]
        if geometry.owner is None:
            layer = self.write(number, k, v)
            if number in self._pool.owners:
                self._owners[number] = layer
        else:
            layer = self._owners[geometry.owner].shared_with(self._pool.places[number], geometry)
        layer.sink_logits = None if sink_logits is None else sink_logits.to(layer.device, torch.float32)
        queries = geometry.rope.arrange(q.to(layer.device, layer.dtype)).transpose(1, 2)
        out = self._attend(layer, queries.flatten(0, 1)).reshape(queries.shape).to(q.device)
        return geometry.rope.restore_order(out) if geometry.is_latent else out

    def write(self, number: int, k: Tensor, v: Tensor) -> PagedLayer:
        layer = self._pool.layer(number, v.device, v.dtype)
        k = layer.geometry.rope.arrange(k.to(v.dtype))
        layer.write(self._writes, layer.pages.encode(*[x.transpose(0, 1).flatten(1, 2) for x in (k, v)]))
        return layer

    def positions(self) -> list[int]:
        """Each column's position among the keys that it sees."""
        positions = [0] * self._columns
        for wave in self._waves:
            for span, length in zip(wave.members, wave.lengths, strict=True):
                stop = length + span.scope.takes * self._pool.config.block_size
                positions[span.column : span.column + span.size] = range(stop - span.size, stop)
        return positions

    def _attend(self, layer: PagedLayer, q: Tensor) -> Tensor:
        out = None
        for wave in self._waves:
            columns = None if wave.columns is None else wave.columns.to(q.device)
            result = self._lookup.attend(layer, q if columns is None else q.index_select(0, columns), wave)
            if columns is None:
                return result
            out = (torch.zeros_like(q) if out is None else out).index_put_((columns,), result)
        return torch.zeros_like(q) if out is None else out

    def outcome(self, row: int) -> tuple[Tensor | None, Carried]:
        """A row's selection and what its lookup carries, after the last layer."""
        if row not in self._last:
            return self._selections[row], self._lookup.carried(row)
        wave, i = self._last[row]
        return wave.tables[:, i, :, selected(wave.members[i])].clone(), self._lookup.carried(row)


def _wave(real: list[Span], selections: Sequence[Tensor | None], width: int, inputs: Inputs) -> Wave:
    padding = [replace(real[0], column=column) for column in range(len(real), width)] if inputs.is_padded else []
    members = real + padding
    places = [column for span in members for column in range(span.column, span.column + span.size)]
    columns = None if places == list(range(width)) else inputs.add(places)

    first = members[0].table
    config = first.pool.config
    layers = list(first.pool.geometries.values())
    counts = sorted({span.scope.count for span in members} - {0})
    slots, lengths = zip(*[span.keys() for span in members], strict=True)
    label = [(span.scope, own[-1]) for span, own in zip(members, slots, strict=True)]
    tables = inputs.table(slots)
    if counts:  # Each KV head of each layer has blocks of its own.
        tables = tables.repeat(len(layers), 1, layers[0].kv_heads, 1)
    for count in counts:
        _fill_in_selections(tables, members, selections, count)
    tables = inputs.add(tables).expand(len(layers), -1, -1, -1)

    widths = [span.scope.takes * config.block_size for span in members]
    gaps = Gaps([span.front for span in members], widths, config.reach) if any(widths) else None
    room = tables.shape[-1] * config.block_size - first.skip
    spans = inputs.spans([span.size for span in members], list(lengths), first.skip, room, gaps, first.is_scratch)
    return Wave(members, len(real), lengths, spans, tables, columns, label, None if counts else slots)


def _fill_in_selections(tables: Tensor, spans: Sequence[Span], selections: Sequence[Tensor | None], count: int) -> None:
    """A span that looks nothing up keeps the `count` blocks that its row had."""
    kept = {}
    for place, span in enumerate(spans):
        selection = selections[span.row]
        if span.scope.count == count and not span.probes and selection is not None and selection.shape[-1] == count:
            kept[place] = selection
    if kept:
        places = to_device(list(kept), tables.device)
        tables[:, places, :, selected(spans[min(kept)])] = torch.stack(list(kept.values()), 1)


def _waves(spans: Sequence[Sequence[Span]], pool: Pool) -> Iterator[list[Span]]:
    """Each wave has some rows' next spans. A row's stay in order, and those that take blocks apart from the others."""

    def runs(own: Sequence[Span]) -> list[list[Span]]:
        # Ranks must hold the same waves, though one's device may be full before another's.
        if len(own) <= 1 or pool.resident is not None or pool.config.uses_far_keys or pool.is_split:
            return [[span] for span in own]
        alike = [list(group) for _, group in groupby(own, lambda span: span.scope.takes > 0)]
        return [group[i : i + _SPANS_PER_WAVE] for group in alike for i in range(0, len(group), _SPANS_PER_WAVE)]

    for turn in zip_longest(*map(runs, spans)):
        members = [span for run in filter(None, turn) for span in run]
        # A long span that takes nothing would only slow the others' lookups.
        plain = [span for span in members if span.size > 1 and not span.scope.takes]
        others = [span for span in members if span.size == 1 or span.scope.takes]
        yield from filter(None, (plain, others) if any(span.scope.takes for span in others) else (members,))


def _writes(tables: Sequence[PageTable], places: list[list[int]], columns: Columns, inputs: Inputs) -> Writes:
    """Padding is written to place 0, which nothing reads."""
    pool = tables[0].pool
    padded = [0] * columns.count
    for own, end in zip(places, columns.ends, strict=True):
        padded[end - len(own) : end] = own
    are_indexed = [pool.is_indexed and not table.is_scratch for table in tables]
    return Writes.of(places, padded, are_indexed, pool.config.block_size, inputs)
