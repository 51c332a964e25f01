"""The oracle for the search: its ranking in plain loops, for a text whose paragraphs each fill one block.

The heads are in the first layer, where a token's key and query do not depend on the others.
"""

import math
import random
import statistics

import torch
from reference import rotate


def paragraphs(count, seed):
    """Each has 32 bytes. Their words are numbers, which have no stems."""
    rng = random.Random(seed)
    words = [f"{rng.randrange(10**4, 10**5)}" for _ in range(2 * count)]
    return [" ".join(rng.sample(words, 5)) + ".\n\n" for _ in range(count)]


def first_layer(stock, ids):
    """Queries [H, T, D], scaled, and each one's keys."""
    layer = stock.model.layers[0]
    x = layer.input_layernorm(stock.model.embed_tokens(torch.tensor(ids)))
    q, k = (
        each(x).view(len(ids), -1, 16).transpose(0, 1).double()
        for each in (layer.self_attn.q_proj, layer.self_attn.k_proj)
    )
    return q / 4, k.repeat_interleave(2, 0)


def by_words(text, query, opening, shown):
    """BM25, and how much of the query the best block matches. The words of the `opening` are in sight already."""
    blocks = [[]] * opening + [paragraph.strip(".\n").split() for paragraph in text[opening:]]

    def rarity(count):
        return math.log(1 + (len(blocks) - count + 0.5) / (count + 0.5))

    scores, perfect = [0.0] * len(blocks), 2 * rarity(0)
    for word in set(query.strip(".\n").split()):
        own = [0, *(block.count(word) for block in blocks), 0]
        counts = [own[n + 1] + (own[n] + own[n + 2]) / 2 for n in range(len(blocks))]
        weight = rarity(sum(count > 0 for count in counts))
        perfect += weight
        for n in range(shown, len(blocks)):
            scores[n] += weight * counts[n] * 2.2 / (counts[n] + 1.2)
    return scores, max(scores) / perfect


def by_heads(stock, ids, query, shown, heads):
    keys, queries = first_layer(stock, ids)[1], first_layer(stock, query)[0]
    scores = torch.zeros(len(ids) // 32, dtype=torch.float64)
    for _, head in heads:
        step = (keys[head].abs().amax(-1, keepdim=True) / 126).half().double()
        stored = ((keys[head] / step).round() * step)[32 * shown :]
        shares = (rotate(queries[head], 128) @ stored.T).softmax(-1).view(len(query), -1, 32).sum(-1)
        scores[shown:] += shares.amax(0) ** 0.25 / len(heads)
    return scores


def standardised(scores):
    return [(x - statistics.mean(scores)) / max(statistics.pstdev(scores), 1e-6) for x in scores]


def view_of(stock, tokenizer, text, c, heads, looking):
    """The view's ids. Requests are sought in the first and last two blocks."""
    encode, size = tokenizer.encode, c.n_init + c.n_local + c.reread - c.n_local // 8
    opening, end = min(c.n_local // 4, size // 6) // 32, len(text) - min(c.n_local // 2, size // 3) // 32
    body = encode("".join(text[:end]))

    probe = encode(text[0] + text[-2] + text[-1])
    q, k = (rotate(x, range(len(probe))) for x in first_layer(stock, probe))
    attention = torch.zeros(len(probe), dtype=torch.float64)
    for _, head in looking:
        for t in range(len(probe) - 4, len(probe)):
            attention[: t + 1] += (k[head, : t + 1] @ q[head, t]).softmax(0)
    attention[0] = 0
    shares = attention.view(3, 32)[:, :31].sum(1)
    queries = []
    clarities = []
    for paragraph, share in zip((text[0], *text[-2:]), shares.tolist(), strict=True):
        first = 2 if paragraph == text[0] else opening  # Not beside itself.
        words, clarity = by_words(text[:end], paragraph, opening, first)
        own = by_heads(stock, body, encode(paragraph[:-1]), opening, heads).tolist()[opening:]
        scores = [clarity / 0.5 * a + b for a, b in zip(standardised(words)[opening:], standardised(own), strict=True)]
        queries.append((clarity * share**0.5, scores))
        clarities.append(clarity)

    best = max(weight for weight, _ in queries)
    scores = dict.fromkeys(range(opening, end), 0.0)
    for weight, own in queries:
        for n in scores:
            scores[n] = max(scores[n], own[n - opening] / max(own) * weight / best)
    vagueness = 1 - statistics.fmean(clarities, [weight for weight, _ in queries]) / 0.23
    count = 2 * size // 32 + 1
    for rank in range(count):
        n = opening + int((rank * (5**0.5 - 1) / 2 % 1) ** 3 * len(scores))
        scores[n] = max(scores[n], vagueness * (1 - (rank + 1) / count))

    def joined(numbers):
        return encode("".join(text[n] for n in sorted(numbers)))

    chosen = {*range(opening), *range(end, len(text))}
    for n in sorted(scores, key=lambda n: -scores[n]):
        if len(joined(chosen | {n})) <= size:
            chosen.add(n)
    return joined(chosen)
