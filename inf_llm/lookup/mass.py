"""The default lookup: retrieve the blocks that would draw the most attention."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..cache.layer import PagedLayer
from ..kernels.backend import choose_backend
from ..kernels.inputs import Inputs
from .base import Carried, Grid, Lookup, Span, rank_key

SCORES = "votes"  # What they are carried as. Stored contexts have this name.

_HALF_LIFE = 32  # Tokens after which a query's score counts half.
# A block scores at least this share of its neighbour's. So a clear winner is read with its surroundings, and these
# crowd out the lesser matches that a model would mistake for it.
_NEIGHBOUR_SHARE = 0.85


class MassLookup(Lookup):
    """A row carries each KV head's score for each block, [layers, G, N]."""

    def __init__(self, carried: Sequence[Carried], grids: Sequence[Grid], inputs: Inputs) -> None:
        self._carried = carried
        self._num_blocks = {run[-1].row: run[-1].scope.first_block for grid in grids for run in grid}
        self._places = {row: place for place, row in enumerate(self._num_blocks)}  # In `_scores`.
        self._grids = [_GridInputs(grid, [self._places[run[0].row] for run in grid], inputs) for grid in grids]
        if grids:
            self._scores = inputs.add(self._earlier_scores(grids[0][0][0], inputs))

    def top_blocks(self, layer: PagedLayer, grid: int, q: Tensor) -> Tensor:
        own = self._grids[grid]
        kept = self._scores[layer.place]
        scores = _block_scores(layer, own, q).to(kept.device)
        num_blocks = scores.shape[-1]
        latest = kept[own.places, :, :num_blocks]
        for now, fade in zip(scores.unbind(2), own.fades, strict=True):
            latest = torch.maximum(now, latest * fade, out=now)
        kept[own.places, :, :num_blocks] = latest

        # A few heads do a model's retrieval. Passing their scores up lets later layers see what they found.
        total = layer.geometry.ranks.mean(scores.mean(1, keepdim=True)) + own.totals[layer.place - 1]
        own.totals[layer.place] = total
        blocks = _best(scores + total, own.hidden, own.neighbours, own.count).transpose(1, 2)
        return own.blocks.slots.gather(1, blocks.flatten(1)).view(-1, *blocks.shape[2:])

    def carried(self, row: int) -> Carried:
        if row not in self._places:
            return self._carried[row]
        return {SCORES: self._scores[:, self._places[row], :, : self._num_blocks[row]].clone()}

    def _earlier_scores(self, any_span: Span, inputs: Inputs) -> Tensor:
        """[layers, R, G, N]"""
        layers = list(any_span.table.pool.geometries.values())
        width = max(grid.hidden.shape[-1] for grid in self._grids)
        shape = (len(layers), inputs.rows(len(self._places)), layers[0].kv_heads, width)
        scores = torch.zeros(shape, dtype=torch.float32, device=inputs.device)
        for row, place in self._places.items():
            earlier = self._carried[row].get(SCORES)
            if isinstance(earlier, Tensor):
                scores[:, place, :, : earlier.shape[-1]] = earlier
        return scores


class _GridInputs:
    """What all layers need for R rows' M lookups, of P probes each."""

    def __init__(self, grid: Grid, places: list[int], inputs: Inputs) -> None:
        spans = [span for run in grid for span in run]
        table, probes = spans[0].table, spans[0].probes
        self.count = spans[0].scope.count
        self.shape = (len(grid), len(grid[0]), len(probes))
        self.places = inputs.add(places)
        self.columns = inputs.add([span.column + probe for span in spans for probe in probes])
        self.totals: dict[int, Tensor | int] = {-1: 0}  # By layer, so that a layer can run again for its gradients.

        self.blocks = inputs.blocks([run[0].table.blocks(run[-1].scope.first_block) for run in grid])
        counts = torch.tensor([[span.scope.first_block for span in run] for run in grid], device="cpu")
        numbers = torch.arange(self.blocks.slots.shape[1], device="cpu")
        self.hidden = inputs.add(numbers >= counts[:, None, :, None])

        fades = [[0.0 if span.age is None else 0.5 ** (span.age / _HALF_LIFE) for span in run] for run in grid]
        self.fades = inputs.add(_floats(fades).T[..., None, None]).unbind()
        ages = probes[-1] - _floats(probes)[:, None]
        self.weights = inputs.add(0.5 ** (ages / _HALF_LIFE))
        reach = self.count // 2
        self.neighbours = inputs.add(_NEIGHBOUR_SHARE ** _floats(range(-reach, reach + 1)).abs())

        # Sinks and window count in the normaliser, so a head that only looks nearby gives every block little.
        lasts = probes[-1:] if isinstance(probes, range) else probes  # Adjacent probes share a span.
        slots, lengths = zip(*[span.keys(last, 0) for span in spans for last in lasts], strict=True)
        sizes = [len(probes) // len(lasts)] * len(slots)
        self.near_table = inputs.add(inputs.table(slots))
        self.near = inputs.spans(sizes, list(lengths), table.skip, self.near_table, table.pool.config.block_size)


def _floats(values: Sequence[object]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _block_scores(layer: PagedLayer, grid: _GridInputs, q: Tensor) -> Tensor:
    """A probe gives a block the square of the share of attention that the block would get -> [R, G, M, N].

    Most queries spread their attention thinly, and in a plain sum they would drown the few that point at
    something. Hence the square, and hence a block counts its best recent score and not their total.
    """
    geometry = layer.geometry
    rows, lookups, probes = grid.shape
    backend = choose_backend(layer.config.fattn, q)

    def by_kv_head(x: Tensor) -> Tensor:
        return x.view(rows, lookups * probes, geometry.kv_heads, -1, x.shape[-1]).transpose(1, 2).flatten(2, 3)

    q = q.index_select(0, grid.columns.to(q.device))
    near = backend.span_mass(q, layer.fetch(grid.near_table), grid.near, layer.pages, geometry)
    if layer.sink_logits is not None:
        near = near.logaddexp(layer.sink_logits)
    far_q = by_kv_head(geometry.rope.rotate_to(q, layer.config.n_local) * geometry.scale)
    far = backend.block_mass(far_q, layer.index or layer.pages, grid.blocks, geometry.softcap)
    far.unflatten(2, (lookups, -1)).masked_fill_(grid.hidden[:, :, :, None].to(q.device), -torch.inf)
    shares = torch.cat([far, by_kv_head(near[..., None])], -1).softmax(-1)[..., :-1]
    by_probe = shares.square().unflatten(2, (lookups, probes, -1)).sum(4)  # [R, G, M, P, N]
    return (by_probe * grid.weights.to(q.device)).amax(3)


def _best(scores: Tensor, hidden: Tensor, neighbours: Tensor, count: int) -> Tensor:
    """The top blocks [..., count]. Runs of adjacent blocks stay in order, and better runs come nearer the window."""
    reach = len(neighbours) // 2
    around = pad(scores, (reach, reach)).unfold(-1, len(neighbours), 1)
    lifted = (around * neighbours).amax(-1).masked_fill_(hidden, -1)
    blocks, ranks = rank_key(lifted, bits=8).topk(count).indices.sort()
    ranks = ranks.float()  # MPS reduces no integers.
    run = pad((blocks.diff() > 1).cumsum(-1), (1, 0))
    best_of_run = ranks.scatter_reduce(-1, run, ranks, "amin", include_self=False).gather(-1, run)
    return blocks.gather(-1, best_of_run.argsort(dim=-1, descending=True, stable=True))
