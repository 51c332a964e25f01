"""Seeded tasks that need no download: facts hidden in filler, after RULER's designs."""

from __future__ import annotations

import random
import re
import string
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice, pairwise

from ..hf.heads.filler import ADJECTIVES, NOUNS, filler_sentences
from .samples import Sample

TokenCounter = Callable[[str], int]

_FRAME = 64  # Tokens left for the chat template.


@dataclass(frozen=True)
class _Puzzle:
    """The first of `needles` goes at the sample's depth. With `in_order`, the others come after it."""

    needles: list[str]
    question: str
    answers: list[str]
    in_order: bool = False


def make_samples(
    task: str, lengths: Sequence[int], per_length: int, seed: int, haystack: str | None, count_tokens: TokenCounter
) -> list[Sample]:
    """For each length, prompts of about that many tokens, with the fact at evenly spaced depths."""
    samples = []
    for length in lengths:
        for i in range(per_length):
            rng = random.Random(f"{seed}/{task}/{length}/{i}")
            puzzle = _PUZZLES[task](rng)
            depth = i / (per_length - 1) if per_length > 1 else 0.5
            room = length - _FRAME - count_tokens(" ".join([*puzzle.needles, puzzle.question]))
            if room < 0:
                raise ValueError(f"{task} needs a length of at least {length - room} tokens")
            sentences = take_tokens(sentences_of(haystack, rng), room, count_tokens)
            earliest = depth if puzzle.in_order else 0
            others = sorted(rng.uniform(earliest, 1) for _ in puzzle.needles[1:])
            places = [(round(at * len(sentences)), order) for order, at in enumerate([depth, *others])]
            for place, order in sorted(places, reverse=True):
                sentences.insert(place, puzzle.needles[order])
            labels = {"answers": puzzle.answers, "all_classes": None, "length": length, "depth": round(depth, 4)}
            evidence = puzzle.needles[: len(puzzle.answers)]
            samples.append(Sample({"context": " ".join(sentences), "input": puzzle.question}, labels, evidence))
    return samples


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


def _number(rng: random.Random, digits: int = 7) -> str:
    return str(rng.randrange(10 ** (digits - 1), 10**digits))


def _passkey(rng: random.Random) -> _Puzzle:
    key = _number(rng, 5)
    question = "What number does the text give as the pass key?"  # Asked what it is, a small model defines the term.
    return _Puzzle([f"Make a note of this: the pass key is {key}."], question, [key])


def _keyed(rng: random.Random, keys: int) -> _Puzzle:
    names = [
        f"{adjective} {noun}"
        for adjective, noun in zip(rng.sample(ADJECTIVES, keys), rng.sample(NOUNS, keys), strict=True)
    ]
    values = [_number(rng) for _ in names]
    needles = [f"The label on the {name} reads {value}." for name, value in zip(names, values, strict=True)]
    return _Puzzle(needles, f"What number does the label on the {names[0]} read?", values[:1])


def _multivalue(rng: random.Random) -> _Puzzle:
    name = f"{rng.choice(ADJECTIVES)} {rng.choice(NOUNS)}"
    values = [_number(rng) for _ in range(4)]
    needles = [f"One label on the {name} reads {value}." for value in values]
    return _Puzzle(needles, f"List the numbers on all four labels of the {name}.", values)


def _variables(rng: random.Random) -> _Puzzle:
    names = ["".join(rng.sample(string.ascii_uppercase, 5)) for _ in range(5)]
    value = _number(rng, 5)
    needles = [f"Let {name} = {source}." for source, name in pairwise([value, *names])]
    return _Puzzle(needles, f"List all five variables that end up equal to {value}.", names, in_order=True)


_PUZZLES: dict[str, Callable[[random.Random], _Puzzle]] = {
    "probe_passkey": _passkey,
    "probe_single": lambda rng: _keyed(rng, 1),
    "probe_multikey": lambda rng: _keyed(rng, 4),
    "probe_multivalue": _multivalue,
    "probe_variables": _variables,
}
