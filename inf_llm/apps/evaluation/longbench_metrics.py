"""LongBench's metrics, each (prediction, one reference) -> 0..1. Their oddities are kept, so that scores compare."""

from __future__ import annotations

import difflib
import logging
import re
import string
from collections import Counter
from collections.abc import Sequence

from ...system.extras import require

_CHINESE_MARKS = (
    "\uff01-\uff0d\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff64\u3001-\u3003\u300b-\u3011\u3014-\u301f"
    "\u3030\u303e\u303f\u2013\u2014\u2018\u2019\u201b-\u201f\u2026\u2027\ufe4f"
)
_ASCII_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}]")
_ANY_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}{_CHINESE_MARKS}\\s]")


def f1(prediction: str, reference: str) -> float:
    return overlap(english_words(prediction), english_words(reference))


def f1_chinese(prediction: str, reference: str) -> float:
    return overlap(*([word for word in map(bare_chinese, _segment(text)) if word] for text in (prediction, reference)))


def rouge_l(prediction: str, reference: str) -> float:
    """As the `rouge` package computes it: over distinct words, with sentences that end at every full stop."""
    predicted, gold = (
        [piece.split() or [""] for piece in text.split(".") if piece] for text in (prediction, reference)
    )
    if not predicted or not gold:
        return 0.0
    common = len({word for one in gold for other in predicted for word in _common_subsequence(one, other)})
    precision, recall = (common / len({word for words in side for word in words}) for side in (predicted, gold))
    return 2 * precision * recall / (precision + recall + 1e-8)


def rouge_l_chinese(prediction: str, reference: str) -> float:
    return rouge_l(" ".join(_segment(prediction)), " ".join(_segment(reference)))


def classification(prediction: str, reference: str, classes: Sequence[str]) -> float:
    named = [label for label in classes if label in prediction]
    i = 0
    while i < len(named):  # The original removes while it iterates, and so skips the label after each removal.
        if named[i] in reference and named[i] != reference:
            named.remove(named[i])
        i += 1
    return 1 / len(named) if reference in named else 0.0


def count(prediction: str, reference: str) -> float:
    numbers = re.findall(r"\d+", prediction)
    return numbers.count(reference) / len(numbers) if numbers else 0.0


def retrieval(prediction: str, reference: str) -> float:
    number = re.search(r"\d+", reference)
    if number is None:
        raise ValueError(f"the answer {reference!r} names no paragraph number")
    return count(prediction, number[0])


def code_similarity(prediction: str, reference: str) -> float:
    lines = prediction.lstrip("\n").split("\n")
    line = next((line for line in lines if not any(mark in line for mark in ("`", "#", "//"))), "")
    return round(100 * difflib.SequenceMatcher(None, line, reference).ratio()) / 100


def contains(prediction: str, reference: str) -> float:
    return float(reference.lower() in prediction.lower())


def choice_v2(prediction: str, reference: str) -> float:
    text = prediction.replace("*", "")
    found = re.search(r"The correct answer is \(([A-D])\)", text) or re.search(r"The correct answer is ([A-D])", text)
    return float(found is not None and found[1] == reference)


def english_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", _ASCII_PUNCTUATION.sub("", text.lower())).split()


def bare_chinese(text: str) -> str:
    return _ANY_PUNCTUATION.sub("", text.lower())


def overlap(predicted: Sequence[str], gold: Sequence[str]) -> float:
    """F1 of two multisets."""
    common = (Counter(predicted) & Counter(gold)).total()
    return 2 * common / (len(predicted) + len(gold)) if common else 0.0


def _segment(text: str) -> list[str]:
    jieba = require("jieba", "eval")
    jieba.setLogLevel(logging.WARNING)
    return list(jieba.cut(text))


def _common_subsequence(gold: list[str], predicted: list[str]) -> list[str]:
    lengths = [[0] * (len(predicted) + 1)]
    for word in gold:
        above, row = lengths[-1], [0]
        for j, other in enumerate(predicted):
            row.append(above[j] + 1 if word == other else max(above[j + 1], row[j]))
        lengths.append(row)
    taken = []
    i = len(gold)
    j = len(predicted)
    while i and j:
        if gold[i - 1] == predicted[j - 1]:
            taken.append(gold[i - 1])
            i, j = i - 1, j - 1
        elif lengths[i - 1][j] > lengths[i][j - 1]:
            i -= 1
        else:
            j -= 1
    return taken
