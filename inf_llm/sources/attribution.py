"""Which lines of its prompt each sentence of a reply drew on, by the model's attention and by their words."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import regex
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..hf.heads.attention_map import attention_map
from ..hf.patching.runner import Runner
from ..hf.text.tokens import decode, spell
from ..rows.context_manager import ContextManager
from ..search.sentences import sentences_in
from ..search.terms import terms_of
from .citations import Citation

_MOST = 3  # Lines for a sentence.
_LEAST_SHARE = 0.5  # Of the best line's score.
_WORD = regex.compile(r"\w+(?:[.,'’]\w+)*")
_LITTLE_WORD = regex.compile(r"(?<![\w'’])\p{LC}\p{Ll}{0,2}(?:['’]\p{Ll}{1,2})?(?![\w'’])")
_TELLING = 0.25  # A word that more than this share of the lines have is not worth showing.


@dataclass(frozen=True)
class Exchange:
    """A prompt and the reply to it. The `history`, if there is one, has read the start of them exactly."""

    prompt: Sequence[int]
    reply: Sequence[int]
    history: ContextManager | None = None


class Support(NamedTuple):
    """Characters `start` to `end` of text number `text`, with the `words` that they share with the sentence."""

    text: int
    start: int
    end: int
    score: float
    words: tuple[str, ...]


class Supported(NamedTuple):
    """Characters of the reply, and their supports, best first. Scores are shares of 1."""

    sentence: range
    supports: Sequence[Support]


def attribute(
    runner: Runner, tokenizer: PreTrainedTokenizerBase, exchange: Exchange, texts: Sequence[str], reply: str
) -> list[Supported]:
    """`texts` stand in the prompt, in this order. The `reply` is the part of what was generated that the user sees."""
    lines = [(number, line) for number, text in enumerate(texts) for line in sentences_in(text)]
    spelled = [texts[number][line.start : line.stop] for number, line in lines]
    sentences = sentences_in(reply)
    said = [reply[sentence.start : sentence.stop] for sentence in sentences]
    if not (lines and sentences):
        return [Supported(sentence, ()) for sentence in sentences]
    attention = _attention(runner, tokenizer, exchange, spelled, said)
    words = _Words(spelled)
    result = []
    for sentence, text, drawn in zip(sentences, said, attention.numpy(), strict=True):
        # Attention finds what a reply puts in other words; words tell a line that was copied from one that was scanned.
        scores = _as_shares(drawn) + _as_shares(words.overlap(text) ** 2)
        best = [i for i in np.argsort(-scores, kind="stable")[:_MOST] if scores[i] > _LEAST_SHARE * scores.max()]
        supports = [
            Support(lines[i][0], lines[i][1].start, lines[i][1].stop, float(scores[i]) / 2, words.shared(i, text))
            for i in best
        ]
        result.append(Supported(sentence, supports))
    return result


def cite_exactly(
    runner: Runner, tokenizer: PreTrainedTokenizerBase, exchange: Exchange, given: Sequence[str] | None, reply: str
) -> tuple[Citation, ...]:
    """As `cite` does, for a row that was read exactly and so looked nothing up."""
    texts = [decode(tokenizer, exchange.prompt)] if given is None else given
    scores: defaultdict[tuple[int, int, int], float] = defaultdict(float)
    for _, supports in attribute(runner, tokenizer, exchange, texts, reply):
        for support in supports:
            scores[support.text, support.start, support.end] += support.score
    best = max(scores.values(), default=1)
    return tuple(
        Citation(start, end, score / best, texts[number][start:end], None if given is None else number)
        for (number, start, end), score in sorted(scores.items())
    )


def _attention(
    runner: Runner, tokenizer: PreTrainedTokenizerBase, exchange: Exchange, lines: Sequence[str], said: Sequence[str]
) -> Tensor:
    """[sentences, lines], from the positions that predict each sentence's tokens."""
    ids = [*exchange.prompt, *exchange.reply]
    owners = torch.full((len(ids),), len(lines), device="cpu")  # All else goes to one more line.
    for number, tokens in enumerate(_tokens_of(lines, tokenizer, exchange.prompt)):
        owners[tokens.start : tokens.stop] = number
    cache = exchange.history.body if exchange.history else None
    by_token = attention_map(runner, cache, ids[:-1], len(exchange.prompt) - 1, owners[:-1], len(lines) + 1)
    sentences = [tokens or range(len(by_token)) for tokens in _tokens_of(said, tokenizer, exchange.reply)]
    return torch.stack([by_token[tokens.start : tokens.stop, :-1].sum(0) for tokens in sentences])


def _tokens_of(parts: Sequence[str], tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> list[range]:
    """Each part at its last place before the next; no tokens for one that the tokenizer has changed."""
    pieces = [spell(tokenizer, ids, at, at + 1) for at in range(len(ids))]
    text = "".join(pieces)
    offsets = list(accumulate(map(len, pieces), initial=0))
    stop = len(text)
    found = []
    for part in reversed(parts):
        start = text.rfind(part, 0, stop)
        found.append(
            range(bisect_right(offsets, start) - 1, bisect_left(offsets, start + len(part))) if start >= 0 else range(0)
        )
        stop = start if start >= 0 else stop
    return found[::-1]


def _as_shares(scores: np.ndarray) -> np.ndarray:
    return scores / max(scores.sum(), 1e-9)


class _Words:
    """A word counts the more, the fewer of the lines have it."""

    def __init__(self, lines: Sequence[str]) -> None:
        self._lines = lines
        self._terms = [set(terms_of(line)) for line in lines]
        self._counts = Counter(term for terms in self._terms for term in terms)

    def overlap(self, sentence: str) -> np.ndarray:
        own = _content_of(sentence)
        return np.array([sum(1 / self._counts[term] for term in terms & own) for terms in self._terms])

    def shared(self, line: int, sentence: str) -> tuple[str, ...]:
        most = max(_TELLING * len(self._lines), 1)
        telling = {term for term in _content_of(sentence) if self._counts[term] <= most}
        return tuple(dict.fromkeys(_having(self._lines[line], telling)))


def _content_of(sentence: str) -> set[int]:
    """Its terms, less the little words. A few lines cannot tell that those are common."""
    return set(terms_of(_LITTLE_WORD.sub(" ", sentence)))


def _having(line: str, terms: set[int]) -> Iterator[str]:
    return (word for word in _WORD.findall(line) if not terms.isdisjoint(terms_of(word)))
