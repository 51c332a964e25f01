"""The oracle: docs/method.md, one head and one query at a time, for a Llama with default rope."""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from transformers import AttentionInterface

from inf_llm.view.turns import Markup

NO_MARKUP = Markup()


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
    """For a baseline, as (start, stop, role). The first may go on with the window that the prompt ended with."""
    steps, interval = [], min(c.lookup_interval, c.exc_block_size)
    exact = 0 if c.uses_far_keys else c.budget + c.block_size
    for t in range(start, stop):
        due = last_lookup is None or t >= (exact if last_lookup < exact else last_lookup + interval)
        last_lookup = t if due else last_lookup
        steps.append((t, t + 1, "causal" if due else "same window"))
    return steps


def block(c, n):
    return list(range(c.n_init + n * c.block_size, c.n_init + (n + 1) * c.block_size))


def coarse(score, bits=8):
    mantissa, exponent = math.frexp(score)
    return math.ldexp(math.trunc(mantissa * 2**bits), exponent)


def left_the_window(t, c):
    return max(t - c.n_init - c.n_local, 0) // c.block_size


@dataclass
class Sight:
    """What a token sees: the `front`, then `takes` of the `blocks`, then the `window`, which ends with itself."""

    front: Sequence[int]
    window: Sequence[int]
    blocks: Sequence[Sequence[int]] = ()
    takes: int = 0


def cut_score(ids, t, markup):
    mixed = 0
    for token in reversed(ids[max(t - 7, 0) : t + 1]):
        mixed = (mixed + token) * 0x9E3779B97F4A7C15 % 2**64
        mixed ^= mixed >> 32
    for _ in range(7 - t):
        mixed = mixed * 0x9E3779B97F4A7C15 % 2**64
        mixed ^= mixed >> 32
    return ids[t] in markup.closers, ids[t] in markup.line_ends and ids[t] not in markup.closers, mixed >> 34


def cuts(ids, c, markup):
    """Where each piece begins."""
    scores = [cut_score(ids, t, markup) for t in range(len(ids))]
    longest = c.budget + c.block_size - c.piece_lead - len(markup.opening)
    starts = [0]
    for stop in range(1, len(ids)):
        size = stop - starts[-1]
        if size == longest or (size >= c.piece_size and scores[stop - 1] == max(scores[stop - c.piece_size : stop])):
            starts.append(stop)
    return starts


def in_the_body(ids, c, markup, first_spare):
    """What each of a body's tokens sees, and the prefaces' ids and sights. Those are laid out from `first_spare` on."""
    if len(ids) <= max(c.budget + c.block_size, c.exact_window):
        return [Sight([], range(t + 1)) for t in range(len(ids))], [], []
    sights, spare_ids, spare_sights = [], [], []
    for start, stop in pairwise([*cuts(ids, c, markup), len(ids)]):
        preface = [*markup.opening, *ids[start - c.piece_lead : start]] if start > c.piece_lead else ids[:start]
        places = [first_spare + len(spare_ids) + i for i in range(len(preface))]
        spare_ids += preface
        spare_sights += [Sight([], places[: i + 1]) for i in range(len(preface))]
        sights += [Sight(places, range(start, t + 1)) for t in range(start, stop)]
    return sights, spare_ids, spare_sights


def in_order(t, c):
    """What a body's token sees where there are no pieces."""
    exact = max(c.budget + c.block_size, c.exact_window)
    if t < exact:
        return Sight([], range(t + 1))
    first = left_the_window(t - (t - exact) % c.exc_block_size, c)
    return Sight(range(c.n_init), range(block(c, first)[0], t + 1))


def looking(t, c, pinned=()):
    """`pinned` are blocks' numbers."""
    if t < max(c.budget + c.block_size, c.exact_window):
        return Sight([], range(t + 1))
    first = left_the_window(t, c)
    held = sum(n < first + (c.n_local - c.n_local // 4) // c.block_size for n in pinned)
    takes = max(c.topk - held, c.topk // 4, 1)
    first += takes + held - c.topk
    front = [*range(c.n_init), *(j for n in sorted(pinned) if n < first for j in block(c, n))]
    return Sight(front, range(block(c, first)[0], t + 1), [block(c, n) for n in range(first) if n not in pinned], takes)


def best(scores, count):
    return sorted(sorted(scores, key=lambda n: (coarse(scores[n]), n))[-count:])


def taken(q, k, sight, c, earlier):
    """The tokens of the blocks that one KV head's queries [heads, D] take, and the scores that it gives."""
    last = len(sight.front) + sight.takes * c.block_size + len(sight.window) - 1
    positions = [*range(len(sight.front)), *range(last + 1 - len(sight.window), last + 1)]
    near = (rotate(q, last) @ rotate(k[[*sight.front, *sight.window]], positions).T).exp().sum(1)
    far = rotate(q, c.n_local)
    expected = {}
    for n, own in enumerate(sight.blocks):
        mean, variance = (x.bfloat16().double() for x in (k[own].mean(0), k[own].var(0, correction=0)))
        spread = (2 * math.log(c.block_size) * far**2 @ variance).sqrt()
        expected[n] = (far @ mean + spread - near.log()).max().item()
    if c.shortlist >= 4:
        expected |= dict.fromkeys(best(earlier, c.shortlist // 4), 1e30)
    masses = {n: (far @ k[sight.blocks[n]].T).exp().sum(1) for n in best(expected, c.shortlist or len(expected))}
    total = near + sum(masses.values())
    scores = {n: (mass / total).square().sum().item() for n, mass in masses.items()}
    return [j for n in best(scores, sight.takes) for j in sight.blocks[n]], scores


def mass_attention(q, k, v, sights, c, totals):
    """`totals` has, by token, the scores that earlier layers gave its blocks."""
    out, group = torch.zeros_like(q), len(q) // len(k)
    for t, sight in enumerate(sights):
        earlier = dict(totals[t])
        for g in range(len(k)):
            heads = slice(g * group, (g + 1) * group)
            far, scores = taken(q[heads, t], k[g], sight, c, earlier) if sight.takes else ([], {})
            totals[t].update(scores)
            seen = [*sight.front, *far, *sight.window]
            z = rotate(q[heads, t], len(seen) - 1) @ rotate(k[g, seen], range(len(seen))).T
            out[heads, t] = z.softmax(1) @ v[g, seen]
    return out


def window_attention(q, k, v, steps, c, totals):
    sights = []
    for start, stop, role in steps:
        if role != "same window":
            first = block(c, left_the_window(start, c))[0]
        sights += [Sight(range(min(c.n_init, t + 1)), range(first, t + 1)) for t in range(start, stop)]
    return mass_attention(q, k, v, sights, c, totals)


def far_attention(q, k, v, steps, c, totals):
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


def reference_logits(stock, ids, config, prompt_length=None, pinned=(), markup=NO_MARKUP):
    """The first `prompt_length` ids are read as a prompt, and the others as in decoding."""
    prompt_length = len(ids) if prompt_length is None else prompt_length
    if config.type == "inf-llm" and config.lookup == "mass":
        end = max(prompt_length - min(128, config.n_local), 0)
        sights, spare_ids, spare_sights = in_the_body(ids[:end], config, markup, len(ids))
        sights += [looking(t, config, pinned) for t in range(end, len(ids))]
        return logits_by(mass_attention, stock, [*ids, *spare_ids], config, sights + spare_sights)[: len(ids)]
    steps = prompt_steps(prompt_length, config)
    steps += causal_steps(prompt_length, len(ids), config, prompt_length - 1 if prompt_length else None)
    return logits_by(far_attention if config.uses_far_keys else window_attention, stock, ids, config, steps)


def logits_in_order(stock, ids, c):
    end = len(ids) - min(128, c.n_local)
    sights = [in_order(t, c) if t < end else looking(t, c) for t in range(len(ids))]
    return logits_by(mass_attention, stock, ids, c, sights)


def logits_in_view(stock, body, view, reply, c, markup, count):
    """For the last token of the `view`, and for the `reply`. They take `count` blocks of the `body`."""
    ids = [*body, *view, *reply]
    sights, spare_ids, spare_sights = in_the_body(body, c, markup, len(ids))
    blocks = [block(c, n) for n in range((len(body) - c.n_init) // c.block_size)]
    end = prompt_steps(len(view), c)[-3][0]
    for t in range(len(view) + len(reply)):
        own = range(len(body), len(body) + t + 1)
        takes = count if t >= max(end, c.n_init) else 0
        sights.append(Sight(own[: c.n_init], own[c.n_init :], blocks, takes))
    logits = logits_by(mass_attention, stock, [*ids, *spare_ids], c, sights + spare_sights)
    return logits[len(body) + len(view) - 1 : len(ids)]


def logits_by(method, stock, ids, config, plan):
    totals = defaultdict(Counter)

    def attention(module, q, k, v, attention_mask, scaling, **_):
        out = method(q[0].double() * scaling, k[0].double(), v[0].double(), plan, config, totals)
        return out.float().transpose(0, 1)[None], None

    AttentionInterface.register("reference", attention)
    model = copy.deepcopy(stock)
    model.config._attn_implementation = "reference"
    model.model.rotary_emb.register_forward_hook(
        lambda *call: (torch.ones_like(call[2][0]), torch.zeros_like(call[2][1]))
    )
    return model(torch.tensor([ids]), use_cache=False).logits[0]
