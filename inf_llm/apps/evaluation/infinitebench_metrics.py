"""InfiniteBench's metrics, each (prediction, label) -> 0..1. A label is a list of strings, whatever its file held."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import takewhile

from ...system.extras import require
from .longbench_metrics import bare_chinese, overlap

Label = Sequence[str]


def first_integer(prediction: str, label: Label) -> float:
    return float(re.findall("[0-9]+", prediction)[:1] == [label[0]])


def word(prediction: str, label: Label) -> float:
    return float(label[0] in _blank(prediction, "\n:\"'.,?!{}").split())


def upper_case_word(prediction: str, label: Label) -> float:
    return word(prediction.upper(), label)


def first_number(prediction: str, label: Label) -> float:
    found = re.search(r"\d+\.\d+|\d+", prediction)
    return float(found is not None and float(found[0]) == float(label[0]))


def last_word(prediction: str, label: Label) -> float:
    words = _blank(prediction, "\n.`'\":").split()
    expected = int(label[0])
    try:
        return float(bool(words) and int(words[-1]) == expected)
    except ValueError:
        return 0.0


def common_prefix(prediction: str, label: Label) -> float:
    pairs = zip(re.findall("[0-9]+", prediction), label, strict=False)
    return len(list(takewhile(lambda pair: (pair[0].lstrip("0") or "0") == pair[1], pairs))) / len(label)


def character_f1(prediction: str, label: Label) -> float:
    return max(overlap(bare_chinese(prediction), bare_chinese(reference)) for reference in label)


def rouge_lsum(prediction: str, label: Label) -> float:
    scorer = require("rouge_score.rouge_scorer", "eval").RougeScorer(["rougeLsum"])
    return max(float(scorer.score(reference, prediction)["rougeLsum"].fmeasure) for reference in label)


def choice(prediction: str, label: Label) -> float:
    text = prediction.strip()
    if not text:
        return 0.0
    if text[0] in "ABCD":
        return float(text[0] in label)
    if text in label:
        return 1.0
    text = _blank(text, "\n\"'.,?!{}")
    rest = _after_marker(text, ("answer is:", "answer:", "answer is", "option is"))
    if rest is not None:
        return float(rest.startswith(tuple(label)))
    return float(next((word for word in text.split() if word in "ABCD"), None) in label)


def debug(prediction: str, label: Label) -> float:
    text = prediction.strip()
    if text[:2] in (f"{label[-1]}.", f"{label[-1]}:"):
        return 1.0
    rest = _after_marker(_blank(text, (*"\n`'\"-*", "Option", "option")), ("answer is:", "is:", "answer:"))
    return float(rest is not None and rest.startswith(tuple(label)))


def _blank(text: str, marks: Sequence[str]) -> str:
    return re.sub(" +", " ", re.sub("|".join(map(re.escape, marks)), " ", text))


def _after_marker(text: str, markers: Sequence[str]) -> str | None:
    return next((text.partition(marker)[2][1:] for marker in markers if marker in text), None)
