"""Finds the heads that a search uses: plants facts and requests in generated text, and sees which heads point there."""

from __future__ import annotations

import logging
import math
import random
import zlib
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from ...display.progress import ProgressBar, Work, watched
from ...search.heads import BLOCK_SIZE, Head, HeadKeys, check_heads, kv_heads
from ...search.index import TextIndex
from ...search.reading import reading_all
from ...settings.limits import MAX_HEADS, max_kv_heads
from ...storage.files import cache_folder
from ...storage.formats import CALIBRATION
from ...storage.json_files import read_json, write_json
from ...view.turns import Turns
from ..text.chat_template import render_chat
from ..text.markup import markup_of
from ..text.tokens import encode_raw, encode_text, tokenize
from .facts import FACTS, LAYOUTS
from .filler import filler_sentences
from .fingerprint import Fingerprint
from .lower_layers import LowerLayers

logger = logging.getLogger("inf_llm")

_DEPTH = 0.55  # The share of the layers to look in: depth costs reading time, but only deeper heads match meaning.
_TOP = 4  # A head scores a hit if the fact is in this many of its best blocks.
STANDS_OUT = 0.25  # The hit rate of a retrieval head is well above this, and chance well below.
_REQUEST_HEADS = 4  # Some heads look for a request near the end and some far from it, so one is not enough.
_REQUEST_TRIALS = 16


def retrieval_heads(lower: LowerLayers, fingerprint: Fingerprint | None) -> Work[list[Head]]:
    """The heads that find what a question asks for."""
    return _cached("heads", lower, fingerprint, lambda: calibrate(lower))


def request_heads(lower: LowerLayers, fingerprint: Fingerprint | None) -> Work[list[Head]]:
    """The heads with which a reply's first position looks at what is asked."""
    last_layer = math.ceil(_DEPTH * len(lower.runner.layers)) - 1
    return _cached(f"request-heads-{last_layer}", lower, fingerprint, lambda: calibrate_requests(lower, last_layer))


def _cached(
    kind: str, lower: LowerLayers, fingerprint: Fingerprint | None, measure: Callable[[], Work[list[Head]]]
) -> Work[list[Head]]:
    """From the cache, or measured now and cached."""
    if fingerprint is None:
        return (yield from _with_a_bar(measure()))
    path = cache_folder() / kind / f"{fingerprint.key}.json"
    heads = _stored_heads(path, lower, fingerprint)
    digest = torch.tensor([zlib.crc32(repr(heads).encode())], device="cpu")
    if lower.runner.ranks.agree(digest) and heads:  # Each machine has a cache of its own.
        return heads
    heads = yield from _with_a_bar(measure())
    try:
        write_json(path, {**CALIBRATION.header, "model": fingerprint.fields, "heads": heads})
    except OSError as error:
        logger.warning("the calibration cannot be cached: %s", error)
    return heads


def _with_a_bar(work: Work[list[Head]]) -> Work[list[Head]]:
    """No one asked for this work, and it may take minutes."""
    with ProgressBar("calibrating, once for this model", delay=5, transient=True, unit="") as bar:
        return (yield from watched(work, bar))


def _stored_heads(path: Path, lower: LowerLayers, fingerprint: Fingerprint) -> list[Head]:
    """None, if the file is missing, damaged or another model's."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = read_json(path)
        CALIBRATION.check(stored, path)
        fingerprint.require_same(stored["model"])
        return check_heads(stored["heads"], lower.runner.layers)
    return []


def calibrate(lower: LowerLayers) -> Work[list[Head]]:
    layers = lower.runner.layers
    # A layer that slides never learned to match far keys.
    distant = [i for i, geometry in enumerate(layers) if geometry.window is None] or list(range(len(layers)))
    distant = [i for i in distant if layers[i].head_dim == layers[distant[0]].head_dim]  # Their keys are stacked.
    shallow = [i for i in distant if i < math.ceil(_DEPTH * len(layers))] or distant[:1]
    candidates = [Head(layer, index) for layer in shallow for index in range(layers[layer].all_heads)]
    shares, is_right = yield from examine(lower, candidates)
    hits = is_right.expand_as(shares).gather(2, shares.topk(_TOP).indices).any(2).float().mean(1)
    if hits.max() < STANDS_OUT:
        logger.warning(
            "no head of this model stands out at retrieval; using all in its lower layers, for a larger index"
        )
        return candidates
    heads: list[Head] = []
    room = max_kv_heads(layers[shallow[0]].head_dim)
    for i in hits.argsort(descending=True, stable=True).tolist():
        if len(heads) < MAX_HEADS and len(kv_heads([*heads, candidates[i]], layers)) <= room:
            heads.append(candidates[i])
    return sorted(heads)


def examine(lower: LowerLayers, heads: list[Head]) -> Work[tuple[Tensor, Tensor]]:
    """Each head's attention for each question, [heads, questions, N], and the blocks that hold its fact."""
    sentences = filler_sentences(random.Random(0))
    text = ""
    places = []
    for fact, *_ in FACTS:
        text += " ".join(islice(sentences, 12)) + " "
        places.append((len(text), len(text) + len(fact) - 1))
        text += fact + " "
    _, starts = tokenize(lower.tokenizer, text, BLOCK_SIZE)
    questions = [encode_text(lower.tokenizer, question) for _, *questions in FACTS for question in questions]
    unread = TextIndex(text, [*starts, len(text)], [0, len(text)], HeadKeys.empty(heads, lower.runner.layers))
    for index in reading_all(unread, lower.keys_of_blocks):
        yield index.keys.num_blocks, len(starts)
    shares = []
    for queries in lower.queries(questions, heads):
        shares.append(index.keys.shares(queries))
        yield len(starts), len(starts)
    is_right = torch.zeros(len(FACTS), len(starts), dtype=torch.bool)
    for row, (first, last) in zip(is_right, places, strict=True):
        row[bisect_right(starts, first) - 1 : bisect_right(starts, last)] = True
    return torch.stack(shares, 1), is_right.repeat_interleave(2, 0)


def calibrate_requests(lower: LowerLayers, last_layer: int) -> Work[list[Head]]:
    """Heads are added one by one, each time the one with which they single out the requests best."""
    layers = lower.runner.layers
    candidates = [Head(layer, i) for layer in range(last_layer + 1) for i in range(layers[layer].all_heads)]
    on_request, on_message = [], []
    for number in range(_REQUEST_TRIALS):
        yield number, _REQUEST_TRIALS
        ids, message, request = _request_trial(lower, number)
        attention = lower.attention(ids, candidates)
        on_request.append(attention[:, request].sum(1))
        on_message.append(attention[:, message].sum(1))
    right = torch.stack(on_request, 1)
    total = torch.stack(on_message, 1)  # [candidates, trials]
    chosen: list[int] = []
    for _ in range(min(_REQUEST_HEADS, len(candidates))):
        # Without the added constant, a head that all but ignores the message would win by its rounding errors.
        merit = ((right[chosen].sum(0) + right + 1e-6) / (total[chosen].sum(0) + total + 0.01)).log().mean(1)
        merit[chosen] = -torch.inf
        chosen.append(int(merit.argmax()))
    return sorted(candidates[i] for i in chosen)


def _request_trial(lower: LowerLayers, number: int) -> tuple[list[int], slice, slice]:
    """A prompt, and where its message and its request lie."""
    tokenizer = lower.tokenizer
    rng = random.Random(number)
    rounds, layout = divmod(number, len(LAYOUTS))
    (_, request, _), *others = rng.sample(FACTS, len(FACTS))
    if rounds % 2:
        request = f"Look up {request[0].lower()}{request[1:-1]}."
    sentences = [fact for fact, *_ in others] + list(islice(filler_sentences(rng), 8))
    rng.shuffle(sentences)
    few = " ".join(sentences[: rounds + 1])
    many = " ".join(sentences[rounds + 1 :])
    message = LAYOUTS[layout].format(few=few, many=many, request=request)
    try:
        prompt = render_chat(tokenizer, [{"role": "user", "content": message}], reply=True)
    except ValueError:
        prompt = ""
    if message not in prompt:
        prompt = f"Text:\n{message}\n\nReply:\n"
    if rounds >= 2:  # A caller may give the reply's first words.
        prompt += "The answer is"

    def tokens_of(part: str, first: int = 0) -> slice:
        start = prompt.index(part)
        edges = (len(encode_raw(tokenizer, prompt[:at].rstrip(" "))) for at in (start, start + len(part)))
        return slice(*(edge - first for edge in edges))

    ids = encode_raw(tokenizer, prompt)
    first = Turns(ids, markup_of(tokenizer)).at(tokens_of(request).start).header.start  # A probe starts there too.
    return ids[first:], tokens_of(message, first), tokens_of(request, first)
