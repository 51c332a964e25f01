"""Finds a model's retrieval heads: plants facts in generated text, asks for them, and sees which heads point there."""

from __future__ import annotations

import logging
import math
import random
from bisect import bisect_right
from itertools import islice

import torch
from torch import Tensor

from ..filler import filler_sentences
from ..search.heads import MAX_HEADS, Head, check_heads, kv_heads, max_kv_heads
from ..search.index import BLOCK_SIZE
from ..storage.files import cache_folder
from ..storage.formats import CALIBRATION
from ..storage.json_files import read_json, write_json
from .fingerprint import Fingerprint
from .reader import Reader
from .tokens import encode_text, tokenize

logger = logging.getLogger("inf_llm")

_DEPTH = 0.55  # The share of the layers to look in: depth costs reading time, but only deeper heads match meaning.
_TOP = 4  # A head scores a hit if the fact is in this many of its best blocks.
_STANDS_OUT = 0.25  # The hit rate of a retrieval head is well above this, and chance well below.

# Model-written: a fact, a question in its words, and a question in other words.
_FACTS = (
    (
        "The surgeon keeps her bicycle in the cellar.",
        "Where does the surgeon keep her bicycle?",
        "Where is the doctor's bike stored?",
    ),
    (
        "The orchestra rehearses on Thursdays.",
        "When does the orchestra rehearse?",
        "On which day do the musicians practise?",
    ),
    (
        "The king's horse is called Biscuit.",
        "What is the king's horse called?",
        "What name has the monarch given his stallion?",
    ),
    (
        "The rent of the apartment is 740 dollars.",
        "What is the rent of the apartment?",
        "How much does the tenant pay for the flat?",
    ),
    ("The soup needs a pinch of saffron.", "What does the soup need?", "Which spice goes into the broth?"),
    ("The airport was closed because of fog.", "Why was the airport closed?", "What kept the planes from taking off?"),
    ("The thief escaped through the chimney.", "How did the thief escape?", "Which way did the burglar get out?"),
    (
        "The wedding takes place in Salzburg.",
        "Where does the wedding take place?",
        "In which city will the couple marry?",
    ),
    (
        "The laptop's battery lasts 11 hours.",
        "How long does the laptop's battery last?",
        "How soon must the computer be charged?",
    ),
    ("The attorney was born in 1962.", "When was the attorney born?", "How old is the lawyer?"),
    ("The kitten sleeps under the sofa.", "Where does the kitten sleep?", "Where does the little cat take its naps?"),
    ("The film won 3 prizes.", "How many prizes did the film win?", "Which awards went to the movie?"),
    (
        "The forest shelters 58 wolves.",
        "How many wolves does the forest shelter?",
        "Which wild predators live in the woods?",
    ),
    ("The infant weighed 3400 grams.", "What did the infant weigh?", "How heavy was the newborn baby?"),
    (
        "The army crossed the desert in March.",
        "When did the army cross the desert?",
        "In which month did the soldiers pass the dunes?",
    ),
    (
        "The professor lectures on Byzantine coins.",
        "What does the professor lecture on?",
        "Which subject is taught at the university?",
    ),
    ("The pharmacy opens at 8 o'clock.", "When does the pharmacy open?", "From what hour can one buy medicine?"),
    (
        "The goalkeeper wears a purple shirt.",
        "What does the goalkeeper wear?",
        "Which colour is the football player's jersey?",
    ),
    ("The novel has 612 pages.", "How many pages has the novel?", "How long is the book?"),
    (
        "The factory employs 2150 workers.",
        "How many workers does the factory employ?",
        "How large is the staff of the plant?",
    ),
    (
        "The earthquake destroyed the cathedral.",
        "What did the earthquake destroy?",
        "Which church fell when the ground shook?",
    ),
    (
        "The queen's necklace is made of jade.",
        "What is the queen's necklace made of?",
        "Which stone is in the royal jewellery?",
    ),
    (
        "The railway station has 14 platforms.",
        "How many platforms has the railway station?",
        "At how many tracks can trains stop?",
    ),
    ("The election was won by a florist.", "Who won the election?", "Which candidate got the most votes?"),
)


def retrieval_heads(reader: Reader, fingerprint: Fingerprint) -> list[Head]:
    """From the cache, or measured now and cached."""
    path = cache_folder() / "heads" / f"{fingerprint.key}.json"
    try:
        stored = read_json(path)
        CALIBRATION.check(stored, path)
        fingerprint.require_same(stored["model"])
        return check_heads(stored["heads"], reader.runner.layers)
    except (OSError, ValueError, LookupError, TypeError):
        heads = calibrate(reader)
    try:
        write_json(path, {**CALIBRATION.header, "model": fingerprint.fields, "heads": heads})
    except OSError as error:
        logger.warning("the calibration cannot be cached: %s", error)
    return heads


def calibrate(reader: Reader) -> list[Head]:
    layers = reader.runner.layers
    # A layer that slides never learned to match far keys.
    distant = [i for i, geometry in enumerate(layers) if geometry.window is None] or list(range(len(layers)))
    distant = [i for i in distant if layers[i].head_dim == layers[distant[0]].head_dim]  # Their keys are stacked.
    shallow = [i for i in distant if i < math.ceil(_DEPTH * len(layers))] or distant[:1]
    candidates = [Head(layer, index) for layer in shallow for index in range(layers[layer].heads)]
    shares, is_right = examine(reader, candidates)
    hits = is_right.expand_as(shares).gather(2, shares.topk(_TOP).indices).any(2).float().mean(1)
    if hits.max() < _STANDS_OUT:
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


def examine(reader: Reader, heads: list[Head]) -> tuple[Tensor, Tensor]:
    """Each head's attention for each question, [heads, questions, N], and the blocks that hold its fact."""
    sentences, text, places = filler_sentences(random.Random(0)), "", []
    for fact, *_ in _FACTS:
        text += " ".join(islice(sentences, 12)) + " "
        places.append((len(text), len(text) + len(fact) - 1))
        text += fact + " "
    ids, starts = tokenize(reader.tokenizer, text, BLOCK_SIZE)
    questions = [encode_text(reader.tokenizer, question) for _, *questions in _FACTS for question in questions]
    shares = list(map(reader.index(ids, heads).shares, reader.queries(questions, heads)))
    is_right = torch.zeros(len(_FACTS), len(starts), dtype=torch.bool)
    for row, (first, last) in zip(is_right, places, strict=True):
        row[bisect_right(starts, first) - 1 : bisect_right(starts, last)] = True
    return torch.stack(shares, 1), is_right.repeat_interleave(2, 0)
