"""The oracle: docs/method.md, one head and one query at a time, for a Llama with default rope."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from transformers import AttentionInterface


def rotate(x, positions):
    half = x.shape[-1] // 2
    angles = torch.as_tensor(positions, dtype=torch.float64)[..., None] * 10000 ** (-torch.arange(half).double() / half)
    a, b = x[..., :half], x[..., half:]
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def prompt_steps(length, c):
    steps = []
    while length:
        size = min(length, c.exc_block_size, (1, 32, 96)[len(steps)] if len(steps) < 3 else length)
        steps.append((length - size, length, "question" if len(steps) < 3 else "bulk"))
        length -= size
    return steps[::-1]


def causal_steps(start, stop, c, last_lookup):
    """As (start, stop, role). The first may go on with the view that the prompt ended with."""
    steps, interval = [], min(c.lookup_interval, c.exc_block_size)
    exact = 0 if c.uses_far_keys else c.budget + c.block_size
    for t in range(start, stop):
        due = last_lookup is None or t >= (exact if last_lookup < exact else last_lookup + interval)
        last_lookup = t if due else last_lookup
        steps.append((t, t + 1, "causal" if due else "same view"))
    return steps


def block(c, n):
    return list(range(c.n_init + n * c.block_size, c.n_init + (n + 1) * c.block_size))


def coarse(score, bits=8):
    mantissa, exponent = math.frexp(score)
    return math.ldexp(math.trunc(mantissa * 2**bits), exponent)


@dataclass
class Row:
    """Where a row's tokens lie among all that were ever read. A view retrieves `topk` of the `body`'s blocks."""

    tokens: Sequence[int]
    body: Sequence[int] = ()
    topk: int = 0
    stride: int = 1

    def block(self, c, n):
        return [(self.body or self.tokens)[j] for j in block(c, n)]

    def seen(self, c, count, retrieved, stop):
        first = c.n_init if self.body else c.n_init + count * c.block_size
        return [*self.tokens[: min(c.n_init, stop)], *retrieved, *self.tokens[first:stop]]


def mass_votes(q, k, row, t, count, c):
    """The votes of the query at t."""
    group, votes = len(q) // len(k), torch.zeros(len(k), count, dtype=torch.float64)
    near, blocks = row.seen(c, count, [], t + 1), [row.block(c, n) for n in range(count)]
    for h in range(len(q)):
        z = rotate(k[h // group, near], range(len(near))) @ rotate(q[h, near[-1]], len(near) - 1)
        far = torch.stack([(k[h // group, own] @ rotate(q[h, near[-1]], c.n_local)).exp().sum() for own in blocks])
        votes[h // group] += (far / (far.sum() + z.exp().sum())) ** 2
    return votes


def elect(votes, topk):
    lifted = [
        max(vote * 0.85 ** abs(n - m) for m, vote in enumerate(votes) if abs(n - m) <= topk // 2)
        for n in range(len(votes))
    ]
    ranking = sorted(range(len(votes)), key=lambda n: (coarse(lifted[n]), n))
    runs = []
    for n in sorted(ranking[-topk:]):
        if runs and runs[-1][-1] == n - 1:
            runs[-1].append(n)
        else:
            runs.append([n])
    return [n for run in sorted(runs, key=lambda run: max(map(ranking.index, run))) for n in run]


def probing(start, stop, role, row, c):
    size, probes = stop - start, min(c.bulk_probes, stop - start)
    if role == "bulk":
        return [start + (i + 1) * size // probes - 1 for i in range(probes)]
    return [t for t in range(start, stop) if role != "thinned" or (stop - 1 - t) % row.stride == 0]


def mass_attention(q, k, v, steps, c, tally):
    """A step may bring its Row."""
    out, group, cast = torch.zeros_like(q), len(q) // len(k), {}
    for number, (start, stop, role, *row) in enumerate(steps):
        row = row[0] if row else Row(range(stop))
        if role != "same view":
            count, topk = max(start - c.n_init - c.n_local, 0) // c.block_size, c.topk
            if row.body:
                count, topk = (len(row.body) - c.n_init) // c.block_size, row.topk * (start >= c.n_init)
            is_whole = count <= topk and not row.body
            chosen = [range(count) if is_whole else []] * len(k)
            queries = probing(start, stop, role, row, c)
            if topk and queries and not is_whole:
                cast |= {t: mass_votes(q, k, row, t, count, c) for t in queries}
                fresh = torch.zeros(len(k), count, dtype=torch.float64)
                for t, votes in cast.items():
                    known = votes.shape[1]
                    fresh[:, :known] = fresh[:, :known].maximum(votes * 0.5 ** ((queries[-1] - t) / 32))
                cast = {} if role == "bulk" else cast
                tally[number] = tally.get(number, 0) + fresh.mean(0)
                chosen = [elect((of_head + tally[number]).tolist(), topk) for of_head in fresh]
        for h in range(len(q)):
            retrieved = [j for n in chosen[h // group] for j in row.block(c, n)]
            views = [row.seen(c, count, retrieved, t + 1) for t in range(start, stop)]
            for seen in views:
                z = rotate(k[h // group, seen], range(len(seen))) @ rotate(q[h, seen[-1]], len(seen) - 1)
                out[h, seen[-1]] = z.softmax(0) @ v[h // group, seen]
    return out


def far_attention(q, k, v, steps, c, tally):
    out, received, summaries = torch.zeros_like(q), torch.zeros(q.shape[:2], dtype=torch.float64), []
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    for start, stop, _ in steps:
        probe = rotate(q[:, start:stop], c.n_local - 1).mean(1)
        ranking = sorted(range(len(summaries)), key=lambda n: (coarse((summaries[n] * probe).sum(), 20), n))
        retrieved = [j for n in ranking[-c.topk :] for j in block(c, n)]
        for t in range(start, stop):
            near = list(range(max(t - c.n_local + 1, 0), t + 1))
            loose = range(c.n_init + len(summaries) * c.block_size, near[0]) if c.topk else []
            far = [*range(min(c.n_init, near[0])), *retrieved, *loose]
            for h in range(len(q)):
                z = [rotate(k[h, near], near) @ rotate(q[h, t], t), k[h, far] @ rotate(q[h, t], c.n_local - 1)]
                weights = torch.cat(z).softmax(0)
                received[h, near] += weights[: len(near)]
                out[h, t] = weights @ v[h, near + far]
        while c.topk and (tokens := block(c, len(summaries)))[-1] <= stop - 1 - c.n_local:
            best = received[:, tokens].topk(c.repr_topk).indices
            summaries.append(torch.stack([k[h, tokens][best[h]].mean(0) for h in range(len(q))]))
    return out


def reference_logits(stock, ids, config, prompt_length=None):
    """The first `prompt_length` ids are read as a prompt, and the others as in decoding."""
    prompt_length = len(ids) if prompt_length is None else prompt_length
    steps = prompt_steps(prompt_length, config)
    steps += causal_steps(prompt_length, len(ids), config, prompt_length - 1 if prompt_length else None)
    return logits_by_steps(stock, ids, config, steps)


def logits_in_view(stock, body, view, reply, c, keys_for_every_probe=8192):
    """For the last token of the `view`, and for the `reply`. They retrieve blocks of the `body`."""
    row = Row(range(len(body), len(body) + len(view) + len(reply)), range(len(body)), c.topk - c.reread // c.block_size)
    row.stride = math.ceil(len(body) / keys_for_every_probe)
    steps = [(t, min(t + c.exc_block_size, len(body)), "bulk") for t in range(0, len(body), c.exc_block_size)]
    own = prompt_steps(len(view), c)
    own[-3] = (*own[-3][:2], "thinned")
    own += causal_steps(len(view), len(view) + len(reply), replace(c, n_init=0, n_local=0, topk=-1), len(view) - 1)
    steps += [(*step, row) for step in own]
    return logits_by_steps(stock, [*body, *view, *reply], c, steps)[len(body) + len(view) - 1 :]


def logits_by_steps(stock, ids, config, steps):
    method, tally = far_attention if config.uses_far_keys else mass_attention, {}

    def attention(module, q, k, v, attention_mask, scaling, **_):
        out = method(q[0].double() * scaling, k[0].double(), v[0].double(), steps, config, tally)
        return out.float().transpose(0, 1)[None], None

    AttentionInterface.register("reference", attention)
    model = copy.deepcopy(stock)
    model.config._attn_implementation = "reference"
    model.model.rotary_emb.register_forward_hook(
        lambda *call: (torch.ones_like(call[2][0]), torch.zeros_like(call[2][1]))
    )
    return model(torch.tensor([ids]), use_cache=False).logits[0]
