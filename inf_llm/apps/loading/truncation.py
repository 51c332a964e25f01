"""Keeps a prompt within a run's `max_len`."""

from __future__ import annotations

from itertools import accumulate

from transformers import PreTrainedTokenizerBase

from ...hf.text.tokens import encode_raw
from ...run_config import RunConfig

_SUFFIX_HEAD = 128  # What thunlp/InfLLM keeps of the start in its `suffix` mode.
_CHARACTERS_PER_TOKEN = 4
_PIECE = 2**16
_SEAM = 8  # Tokens that a cut in a text may add.


def fit_prompt(ids: list[int], run: RunConfig, max_new_tokens: int, spare: tuple[int, int] = (0, 0)) -> list[int]:
    """Cut ids from within, so that prompt and reply fit. `spare` counts the first and last ids that must stay."""
    if run.max_len is None or len(ids) + max_new_tokens <= run.max_len:
        return ids
    room = run.max_len - max_new_tokens
    if run.truncation is None:
        raise ValueError(
            f"{len(ids)} tokens and {max_new_tokens} new ones exceed max_len={run.max_len}; set truncation"
        )
    if room < max(sum(spare), 1):
        raise ValueError(f"max_len={run.max_len} leaves no room for the template, the question and the reply")
    head = room // 2 if run.truncation == "middle" else min(_SUFFIX_HEAD, room // 2)
    head = min(max(head, spare[0]), room - spare[1])
    return ids[:head] + ids[len(ids) - (room - head) :]


def has_more_tokens(
    tokenizer: PreTrainedTokenizerBase, text: str, limit: int, characters_per_token: int = _CHARACTERS_PER_TOKEN
) -> bool:
    """Whether it surely has more than `limit`. It counts a piece at a time, so as to stop soon after that."""
    if len(text) <= characters_per_token * limit:
        return False
    size = min(_CHARACTERS_PER_TOKEN * limit, _PIECE) + 64
    counts = (len(encode_raw(tokenizer, text[at : at + size], None)) - _SEAM for at in range(0, len(text), size))
    return any(count > limit for count in accumulate(counts))


def shorten(tokenizer: PreTrainedTokenizerBase, text: str, run: RunConfig) -> str:
    """A text far beyond `max_len` is refused, or loses a middle that `fit_prompt` would cut, before it is tokenized."""
    if run.max_len is None or not has_more_tokens(tokenizer, text, run.max_len):
        return text
    if run.truncation is None:
        raise ValueError(f"{len(text):,} characters exceed max_len={run.max_len}; set truncation")
    size = 2 * _CHARACTERS_PER_TOKEN * run.max_len
    while 2 * size < len(text):
        if all(has_more_tokens(tokenizer, end, run.max_len + _SUFFIX_HEAD) for end in (text[:size], text[-size:])):
            return text[:size] + text[-size:]
        size *= 2
    return text
