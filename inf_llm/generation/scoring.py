"""Splits each row into the prompt and the tokens to score."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from transformers import PreTrainedTokenizerBase

from ..chat_format.prompts import common_start
from ..hf.text.tokens import encode_raw

Pairs = Sequence[tuple[str, str] | str]
Split = tuple[list[int], list[int]]


def split_at_starts(rows: list[list[int]], start: int | Iterable[int] | None, has_context: bool) -> list[Split]:
    first = 0 if has_context else 1  # Nothing predicts a sequence's first token.
    starts = list(start) if isinstance(start, Iterable) else [first if start is None else start] * len(rows)
    if len(starts) != len(rows):
        raise ValueError(f"start has {len(starts)} entries for {len(rows)} rows")
    for i, (ids, at) in enumerate(zip(rows, starts, strict=True)):
        if len(ids) <= first:
            raise ValueError(f"row {i} has {len(ids)} tokens, and scoring needs at least {first + 1}")
        if not hasattr(at, "__index__") or not first <= at <= len(ids):
            raise ValueError(f"start of row {i} must be from {first} to {len(ids)}, not {at!r}")
    return [(ids[:at], ids[at:]) for ids, at in zip(rows, starts, strict=True)]


def split_pairs(tokenizer: PreTrainedTokenizerBase, pairs: Pairs, after: Sequence[int]) -> list[Split]:
    """The two texts are tokenized as one, as the model would meet them. A token that spans the seam is scored."""
    splits = []
    has_context = bool(after)
    for i, pair in enumerate([pairs] if isinstance(pairs, str) else pairs):
        texts = ("", pair) if isinstance(pair, str) and has_context else pair
        if not isinstance(texts, tuple | list) or [type(text) for text in texts] != [str, str]:
            raise ValueError(f"row {i} must be two strings, (prompt, continuation), or one string after a context")
        prompt, whole = (encode_raw(tokenizer, text, after) for text in (texts[0], "".join(texts)))
        seam = common_start(prompt, whole)
        if seam == 0 and not has_context:
            raise ValueError(f"row {i} needs a prompt of at least one whole token before its continuation")
        splits.append((whole[:seam], whole[seam:]))
    return splits
