"""What a probe's facts are hidden in, and how much of it fits."""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Iterator
from itertools import cycle, islice

from ...hf.heads.filler import filler_sentences

TokenCounter = Callable[[str], int]


def sentences_of(haystack: str | None, rng: random.Random) -> Iterator[str]:
    """Generated filler, or the user's text from a random sentence on, round and round."""
    if haystack is None:
        return filler_sentences(rng)
    sentences = re.findall(r"\S.{0,600}?(?:[.!?](?= )|[。！？]|$)|\S.{0,600}", " ".join(haystack.split()))
    return islice(cycle(sentences), rng.randrange(len(sentences)), None)


def take_tokens(sentences: Iterator[str], tokens: int, count_tokens: TokenCounter) -> list[str]:
    """As many whole sentences as fit."""
    taken: list[str] = []
    while True:
        group = list(islice(sentences, 64 if tokens > 8192 else 1))
        tokens -= max(count_tokens(" " + " ".join(group)), 1)
        if tokens < 0:
            return taken
        taken += group
