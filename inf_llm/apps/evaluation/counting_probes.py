"""Probes whose answer lies in no one place: which words does a list have most often?"""

from __future__ import annotations

import math
import random
import string
from collections.abc import Callable

from .haystacks import TokenCounter

Draft = tuple[str, list[str]]  # A text, and the words that are asked for.

COMMON_QUESTION = "Ten entries of this list come up far more often than the rest. Which ten?"
FREQUENT_QUESTION = "Leaving the dots aside, which three words does this coded text use most often?"

_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstv" for vowel in "aeiou"]
_COMMON = 10
_LONG_LIST = 4096  # Tokens. A shorter list has fewer repeats.
_WORDS_FOR_EACH_KIND = 50
_LEAST_FREQUENT = 64  # Words, so that the ranks that are asked for have distinct counts.


def common_words(rng: random.Random, room: int, count_tokens: TokenCounter) -> Draft:
    """A numbered list of distinct words, in which ten entries come 30 times and the others 3."""
    often, seldom = (30, 3) if room >= _LONG_LIST else (6, 1)
    numbers = rng.sample(range(len(_SYLLABLES) ** 4), _COMMON + room)
    common = list(map(_made_up, numbers[:_COMMON]))
    seed = rng.random()

    def draft(kinds: int) -> Draft:
        entries = common * often + list(map(_made_up, numbers[_COMMON:][:kinds])) * seldom
        random.Random(seed).shuffle(entries)
        return "\n".join(f"{number}. {entry}" for number, entry in enumerate(entries, 1)), common

    return _largest(draft, 1, room, count_tokens)


def frequent_words(rng: random.Random, room: int, count_tokens: TokenCounter) -> Draft:
    """Made-up words, whose counts fall with the square of their rank. Dots stand for the first."""
    kinds = max(room // _WORDS_FOR_EACH_KIND, 8)
    made_up = ("".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(kinds))
    vocabulary = ["...", *dict.fromkeys(made_up)]
    seed = rng.random()

    def draft(size: int) -> Draft:
        counts = [int(size / rank**2 * 6 / math.pi**2) for rank in range(1, len(vocabulary) + 1)]
        words = [word for word, count in zip(vocabulary, counts, strict=True) for _ in range(count)]
        random.Random(seed).shuffle(words)
        return " ".join(words), vocabulary[1:4]

    return _largest(draft, _LEAST_FREQUENT, room, count_tokens)


def _made_up(number: int) -> str:
    """All are equally long, so none holds another."""
    return "".join(_SYLLABLES[number // len(_SYLLABLES) ** place % len(_SYLLABLES)] for place in range(4))


def _largest(draft: Callable[[int], Draft], least: int, room: int, count_tokens: TokenCounter) -> Draft:
    """That of the largest size that fits, to within 1%; or else that of the `least`."""
    fitting, too_large = least, max(room, least + 1)
    while too_large - fitting > max(fitting // 100, 1):
        size = min((fitting + too_large) // 2, 4 * fitting)
        if count_tokens(draft(size)[0]) <= room:
            fitting = size
        else:
            too_large = size
    return draft(fitting)
