"""Seeded tasks after RULER's 13 designs: facts hidden in filler, words to count, and questions among paragraphs."""

from __future__ import annotations

import random
import string
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, pairwise

from ...hf.heads.filler import ADJECTIVES, NOUNS
from .counting_probes import COMMON_QUESTION, FREQUENT_QUESTION, common_words, frequent_words
from .haystacks import TokenCounter, sentences_of, take_tokens
from .question_files import QuestionFile
from .samples import Sample

_FRAME = 64  # Tokens left for the chat template.
_COUNTING = {
    "probe_common_words": (common_words, COMMON_QUESTION),
    "probe_frequent_words": (frequent_words, FREQUENT_QUESTION),
}
_WITH_ONE_ANSWER = ("probe_passkey", *_COUNTING)

Maker = Callable[[random.Random], str]


@dataclass(frozen=True)
class _Puzzle:
    """The first of `needles` goes at the sample's depth. With `in_order`, the others come after it.

    They lie in its own `filler` if it has one. `evidence` defaults to a needle for each answer. `names` are what
    they speak of.
    """

    needles: list[str]
    question: str
    answers: list[str]
    in_order: bool = False
    filler: Iterator[str] | None = None
    evidence: Sequence[str] = ()
    names: Sequence[str] = ()

    def sample(self, context: str, length: int, depth: float) -> Sample:
        labels = {"answers": self.answers, "all_classes": None, "length": length, "depth": round(depth, 4)}
        evidence = self.evidence or self.needles[: len(self.answers)]
        return Sample({"context": context, "input": self.question}, labels, evidence)


@dataclass(frozen=True)
class Probe:
    """`questions` are for the tasks that need a file of them."""

    task: str
    count_tokens: TokenCounter
    haystack: str | None = None
    questions: QuestionFile | None = None

    def samples(self, lengths: Sequence[int], per_length: int, seed: int, per_text: int = 1) -> list[Sample]:
        """For each length, texts of about that many tokens. Each has `per_text` facts, at evenly spaced depths.

        Where the question names no fact, each gets a text of its own.
        """
        if self.task in _WITH_ONE_ANSWER:
            per_length, per_text = per_length * per_text, 1
        count = per_length * per_text
        samples = []
        for length in lengths:
            for i in range(per_length):
                rng = random.Random(f"{seed}/{self.task}/{length}/{i}")
                depths = [place / (count - 1) if count > 1 else 0.5 for place in range(i, count, per_length)]
                samples += (
                    [self._to_count(rng, length)] if self.task in _COUNTING else self._to_find(rng, length, depths)
                )
        return samples

    def _to_find(self, rng: random.Random, length: int, depths: Sequence[float]) -> list[Sample]:
        puzzles = self._puzzles(rng, len(depths))
        needles = list(dict.fromkeys(needle for puzzle in puzzles for needle in puzzle.needles))
        room = self._room(length, " ".join([*needles, puzzles[0].question]))
        filler = puzzles[0].filler or sentences_of(self.haystack, rng)
        if puzzles[0].filler:  # It must not answer the other questions.
            names = [name for puzzle in puzzles[1:] for name in puzzle.names]
            filler = (sentence for sentence in filler if not any(name in sentence for name in names))
        sentences = take_tokens(filler, room, self.count_tokens)
        placed: dict[str, float] = {}
        for puzzle, depth in zip(puzzles, depths, strict=True):
            others = sorted(rng.uniform(depth if puzzle.in_order else 0, 1) for _ in puzzle.needles[1:])
            placed |= zip(puzzle.needles, [depth, *others], strict=True)
        places = [(round(placed[needle] * len(sentences)), order) for order, needle in enumerate(needles)]
        for place, order in sorted(places, reverse=True):
            sentences.insert(place, needles[order])
        context = ("" if self.questions else " ").join(sentences).rstrip()
        return [puzzle.sample(context, length, depth) for puzzle, depth in zip(puzzles, depths, strict=True)]

    def _puzzles(self, rng: random.Random, count: int) -> list[_Puzzle]:
        """No two speak of the same thing."""
        puzzles: list[_Puzzle] = []
        for _ in range(100 * count):
            puzzle = _question(self.questions, rng) if self.questions else _PUZZLES[self.task](rng)
            if all(set(puzzle.names).isdisjoint(earlier.names) for earlier in puzzles):
                puzzles.append(puzzle)
            if len(puzzles) == count:
                return puzzles
        raise ValueError(f"{self.task} has too few facts for {count} questions about one text")

    def _to_count(self, rng: random.Random, length: int) -> Sample:
        draft, question = _COUNTING[self.task]
        context, answers = draft(rng, self._room(length, question), self.count_tokens)
        self._room(length, f"{context}{question}")
        return Sample(
            {"context": context, "input": question}, {"answers": answers, "all_classes": None, "length": length}
        )

    def _room(self, length: int, needed: str) -> int:
        room = length - _FRAME - self.count_tokens(needed)
        if room < 0:
            raise ValueError(f"{self.task} needs a length of at least {length - room} tokens")
        return room


def _number(rng: random.Random, digits: int = 7) -> str:
    return str(rng.randrange(10 ** (digits - 1), 10**digits))


def _uuid(rng: random.Random) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


def _thing(rng: random.Random) -> str:
    return f"{rng.choice(ADJECTIVES)} {rng.choice(NOUNS)}"


def _box(rng: random.Random) -> str:
    return f"box {_uuid(rng)}"


def _label(name: str, value: str) -> str:
    return f"The label on the {name} reads {value}."


def _passkey(rng: random.Random) -> _Puzzle:
    key = _number(rng, 5)
    question = "What number does the text give as the pass key?"  # Asked what it is, a small model defines the term.
    return _Puzzle([f"Make a note of this: the pass key is {key}."], question, [key])


def _labels(rng: random.Random, keys: int) -> dict[str, str]:
    pairs = zip(rng.sample(ADJECTIVES, keys), rng.sample(NOUNS, keys), strict=True)
    return {f"{adjective} {noun}": _number(rng) for adjective, noun in pairs}


def _keyed(rng: random.Random, keys: int) -> _Puzzle:
    labels = _labels(rng, keys)
    name = next(iter(labels))
    needles = [_label(*each) for each in labels.items()]
    return _Puzzle(needles, f"What number does the label on the {name} read?", [labels[name]], names=list(labels))


def _multiquery(rng: random.Random) -> _Puzzle:
    labels = _labels(rng, 4)
    *first, last = labels
    question = f"What numbers do the labels on the {', the '.join(first)} and the {last} read?"
    return _Puzzle([_label(*each) for each in labels.items()], question, list(labels.values()), names=list(labels))


def _coded(rng: random.Random) -> _Puzzle:
    name = _thing(rng)
    code = _uuid(rng)
    return _Puzzle([_label(name, code)], f"What code does the label on the {name} read?", [code], names=[name])


def _among_needles(rng: random.Random, make_name: Maker, make_value: Maker) -> _Puzzle:
    """The filler is nothing but facts of the same form."""
    name = make_name(rng)
    value = make_value(rng)
    others = (_label(other, make_value(rng)) for _ in count() if (other := make_name(rng)) != name)
    return _Puzzle(
        [_label(name, value)], f"What does the label on the {name} read?", [value], filler=others, names=[name]
    )


def _multivalue(rng: random.Random) -> _Puzzle:
    name = _thing(rng)
    values = [_number(rng) for _ in range(4)]
    needles = [f"One label on the {name} reads {value}." for value in values]
    return _Puzzle(needles, f"List the numbers on all four labels of the {name}.", values, names=[name])


def _variables(rng: random.Random) -> _Puzzle:
    names = ["".join(rng.sample(string.ascii_uppercase, 5)) for _ in range(5)]
    value = _number(rng, 5)
    needles = [f"Let {name} = {source}." for source, name in pairwise([value, *names])]
    return _Puzzle(
        needles, f"List all five variables that end up equal to {value}.", names, in_order=True, names=[value, *names]
    )


def _question(file: QuestionFile, rng: random.Random) -> _Puzzle:
    """Its paragraphs among the file's others, which are shuffled, and come again if the file is short."""
    question = rng.choice(file.questions)
    others = [f"{each}\n\n" for each in file.paragraphs if each not in question.paragraphs]
    if not others:
        raise ValueError("the file of questions has no other paragraphs to put around a question's own")
    filler = chain.from_iterable(rng.sample(others, len(others)) for _ in count())
    needles = [f"{each}\n\n" for each in question.paragraphs]
    return _Puzzle(
        needles, question.text, question.answers, filler=filler, evidence=question.paragraphs, names=question.paragraphs
    )


_PUZZLES: dict[str, Callable[[random.Random], _Puzzle]] = {
    "probe_passkey": _passkey,
    "probe_single": lambda rng: _keyed(rng, 1),
    "probe_uuid": _coded,
    "probe_multikey": lambda rng: _keyed(rng, 4),
    "probe_needles": partial(_among_needles, make_name=_thing, make_value=_number),
    "probe_uuid_needles": partial(_among_needles, make_name=_box, make_value=_uuid),
    "probe_multiquery": _multiquery,
    "probe_multivalue": _multivalue,
    "probe_variables": _variables,
}
