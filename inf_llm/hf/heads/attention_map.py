"""Where a row's last tokens look, in all of the model's heads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ...attention.kv_cache import KVCache
from ...attention.scheduler import Pass, in_chunks
from ...attention.steps import body_steps
from ...kernels.attention import causal, logits
from ...settings.limits import CHUNK_SIZE
from ..model.anatomy import evaluating
from ..patching.runner import Runner

_WEIGHTS_AT_ONCE = 2**22


@torch.no_grad()
def attention_map(
    runner: Runner, read: KVCache | None, ids: Sequence[int], first: int, owners: Tensor, count: int
) -> Tensor:
    """For each token from `first` on, what it gives each of `count` parts: [tokens, count]. `owners` has each token's.

    A head's shares are squared, so that one that points counts for more than one that spreads thinly. A cache that has
    `read` the start of the ids exactly saves reading them again, and is left as it is.
    """
    runner = runner if read else Runner(runner.model, {})
    cache = read.head(first) if read else KVCache(runner.new_store())
    queries = _queries(runner, cache, ids, first)
    total = torch.zeros(len(ids) - first, count, device="cpu")
    for number, q in queries.items():
        geometry = runner.layers[number]
        keys = geometry.rope.rotate(_keys(cache, number if geometry.owner is None else geometry.owner), 0)
        q = geometry.rope.rotate(geometry.rope.arrange(q).float(), first)
        at_once = max(_WEIGHTS_AT_ONCE // (len(q) * len(ids)), 1)
        for start in range(0, q.shape[1], at_once):
            some = q[:, start : start + at_once]
            seen = first + start + some.shape[1]
            z = logits(some, keys[:, :seen], geometry).masked_fill_(~causal(some.shape[1], seen, q.device), -torch.inf)
            shares = z.new_zeros(*z.shape[:2], count).index_add_(2, owners[:seen].to(q.device), z.softmax(-1))
            total[start : start + at_once] += shares.square().sum(0).cpu()
    return total


def _queries(runner: Runner, cache: KVCache, ids: Sequence[int], first: int) -> dict[int, Tensor]:
    """Reads the rest of the ids. By layer that sees all of them, the queries [H, T, D] from `first` on."""
    seen: defaultdict[int, list[Tensor]] = defaultdict(list)
    wanted = len(ids) - first

    def see(layer: int, q: Tensor, k: Tensor) -> None:
        if runner.layers[layer].window is None:
            seen[layer] = [torch.cat([*seen[layer], q[0]], 1)[:, -wanted:].clone()]

    steps = body_steps(cache.num_tokens, len(ids), cache.store.config)
    with evaluating(runner.model):
        for chunk in in_chunks(cache, steps, ids[cache.num_tokens :], range(0), CHUNK_SIZE):
            runner.observe(Pass([chunk], horizon=len(ids)), [chunk.lead], None, see)
    return {layer: q for layer, (q,) in seen.items()}


def _keys(cache: KVCache, layer: int) -> Tensor:
    """Un-rotated, [G, T, D]."""
    table = cache.state_of(layer).table
    pages = table.pool.layers[layer]
    with table.pool:
        keys = pages.keys(table.slots)[:, table.skip : table.skip + table.length]
    return pages.geometry.ranks.joined(keys, 0)
