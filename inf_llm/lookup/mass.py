"""The default lookup: retrieve the blocks that would draw the most attention."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..cache.layer import PagedLayer
from ..kernels.backend import choose_backend
from ..kernels.inputs import Inputs
from .base import Ballot, Lookup, Notes, rank_key

_HALF_LIFE = 32  # Tokens after which a query's vote counts half.
# A block scores at least this share of its neighbour's. So a clear winner is read with its surroundings, and these
# crowd out the lesser matches that a model would mistake for it.
_NEIGHBOUR_SHARE = 0.85


class MassLookup(Lookup):
    """Its notes are each KV head's `votes` for each block, [layers, G, N]."""

    def __init__(self, notes: Sequence[Notes], ballots: Sequence[Ballot], inputs: Inputs) -> None:
        self._notes = notes
        self._counts = {run[-1].row: run[-1].scope.first_block for ballot in ballots for run in ballot}
        self._seats = {row: seat for seat, row in enumerate(self._counts)}
        self._ballots = [_Ballot(ballot, [self._seats[run[0].row] for run in ballot], inputs) for ballot in ballots]
        if ballots:
            layers = list(ballots[0][0][0].table.pool.geometries.values())
            width = max(ballot.hidden.shape[-1] for ballot in self._ballots)
            votes = torch.zeros(
                len(layers),
                inputs.rows(len(self._seats)),
                layers[0].kv_heads,
                width,
                dtype=torch.float32,
                device=inputs.device,
            )
            for row, seat in self._seats.items():
                if isinstance(earlier := notes[row].get("votes"), Tensor):
                    votes[:, seat, :, : earlier.shape[-1]] = earlier
            self._votes = inputs.add(votes)

    def elect(self, layer: PagedLayer, ballot: int, q: Tensor) -> Tensor:
        own, held = self._ballots[ballot], self._votes[layer.place]
        votes = _cast_votes(layer, own, q).to(held.device)
        latest = held[own.seats, :, : votes.shape[-1]]
        for now, fade in zip(votes.unbind(2), own.fades, strict=True):
            latest = torch.maximum(now, latest * fade, out=now)
        held[own.seats, :, : votes.shape[-1]] = latest
        # A few heads do a model's retrieval. Passing their votes up lets later layers see what they found.
        tally = layer.geometry.ranks.mean(votes.mean(1, keepdim=True)) + own.tallies[layer.place - 1]
        own.tallies[layer.place] = tally
        blocks = _winners(votes + tally, own.hidden, own.neighbours, own.count).transpose(1, 2)
        return own.blocks.slots.gather(1, blocks.flatten(1)).view(-1, *blocks.shape[2:])

    def notes(self, row: int) -> Notes:
        if row not in self._seats:
            return self._notes[row]
        return {"votes": self._votes[:, self._seats[row], :, : self._counts[row]].clone()}


class _Ballot:
    """What all layers need for R rows' M elections, of V voters each."""

    def __init__(self, ballot: Ballot, seats: list[int], inputs: Inputs) -> None:
        spans, table, voters = [span for run in ballot for span in run], ballot[0][0].table, ballot[0][0].voters
        self.count, size = spans[0].scope.count, table.pool.config.block_size
        reach = self.count // 2
        self.shape = len(ballot), len(ballot[0]), len(voters)
        self.seats = inputs.add(seats)
        self.columns = inputs.add([span.column + voter for span in spans for voter in voters])
        self.blocks = inputs.blocks([run[0].table.blocks(run[-1].scope.first_block) for run in ballot])
        counts = torch.tensor([[span.scope.first_block for span in run] for run in ballot], device="cpu")
        self.hidden = inputs.add(torch.arange(self.blocks.slots.shape[1], device="cpu") >= counts[:, None, :, None])
        fades = [[0.0 if span.age is None else 0.5 ** (span.age / _HALF_LIFE) for span in run] for run in ballot]
        self.fades = inputs.add(torch.tensor(fades, dtype=torch.float32, device="cpu").T[..., None, None]).unbind()
        self.weights = inputs.add(
            0.5 ** ((voters[-1] - torch.tensor(voters, dtype=torch.float32, device="cpu")[:, None]) / _HALF_LIFE)
        )
        self.neighbours = inputs.add(
            _NEIGHBOUR_SHARE ** torch.arange(-reach, reach + 1, dtype=torch.float32, device="cpu").abs()
        )
        self.tallies: dict[int, Tensor | int] = {-1: 0}  # By layer, so that a layer can run again for its gradients.

        # Sinks and window count in the normaliser, so a head that only looks nearby abstains.
        lasts = voters[-1:] if isinstance(voters, range) else voters  # Adjacent voters share a span.
        slots, lengths = zip(*[span.keys(last, 0) for span in spans for last in lasts], strict=True)
        self.near_table = inputs.add(inputs.table(slots))
        self.near = inputs.spans(
            [len(voters) // len(lasts)] * len(slots), list(lengths), table.skip, self.near_table, size
        )


def _cast_votes(layer: PagedLayer, ballot: _Ballot, q: Tensor) -> Tensor:
    """Queries vote with the square of the share of attention that each block would get -> [R, G, M, N].

    Most queries spread their attention thinly, and in a plain sum they would drown the few that point at
    something. Hence the square, and hence a block counts its strongest recent vote and not their total.
    """
    geometry, (rows, elections, voters), backend = layer.geometry, ballot.shape, choose_backend(layer.config.fattn, q)

    def by_kv_head(x: Tensor) -> Tensor:
        return x.view(rows, elections * voters, geometry.kv_heads, -1, x.shape[-1]).transpose(1, 2).flatten(2, 3)

    q = q.index_select(0, ballot.columns.to(q.device))
    near = backend.span_mass(q, layer.fetch(ballot.near_table), ballot.near, layer.pages, geometry)
    near = near if layer.sink_logits is None else near.logaddexp(layer.sink_logits)
    far_q = by_kv_head(geometry.rope.rotate_to(q, layer.config.n_local) * geometry.scale)
    far = backend.block_mass(far_q, layer.index or layer.pages, ballot.blocks, geometry.softcap)
    far.unflatten(2, (elections, -1)).masked_fill_(ballot.hidden[:, :, :, None].to(q.device), -torch.inf)
    shares = torch.cat([far, by_kv_head(near[..., None])], -1).softmax(-1)[..., :-1]
    return (shares.square().unflatten(2, (elections, voters, -1)).sum(4) * ballot.weights.to(q.device)).amax(3)


def _winners(votes: Tensor, hidden: Tensor, neighbours: Tensor, count: int) -> Tensor:
    """The best blocks [..., count]. Runs of adjacent blocks stay in order, and better runs come nearer the window."""
    reach = len(neighbours) // 2
    lifted = (pad(votes, (reach, reach)).unfold(-1, len(neighbours), 1) * neighbours).amax(-1)
    blocks, places = rank_key(lifted.masked_fill_(hidden, -1), bits=8).topk(count).indices.sort()
    run, places = pad((blocks.diff() > 1).cumsum(-1), (1, 0)), places.float()  # MPS reduces no integers.
    best_of_run = places.scatter_reduce(-1, run, places, "amin", include_self=False).gather(-1, run)
    return blocks.gather(-1, best_of_run.argsort(dim=-1, descending=True, stable=True))
