"""What a user sees while a patched model reads a long prompt."""

from __future__ import annotations

import logging
import re
import weakref
from collections.abc import Callable
from typing import Any

from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

Progress = Callable[[int, int], None]  # (given tokens read, given tokens in all)

_lengths_served: weakref.WeakKeyDictionary[Any, set[object]] = weakref.WeakKeyDictionary()


class ProgressBar:
    def __init__(self) -> None:
        self._bar: Any = None

    def __call__(self, done: int, total: int) -> None:
        if self._bar is None or (self._bar.total, self._bar.n < done) != (total, True):
            self._bar = tqdm(desc="reading", total=total, unit=" tokens", unit_scale=True, leave=False)
        self._bar.update(done - self._bar.n)
        if done == total:
            self._bar.close()
            self._bar = None


def hush_length_warning(patch: Any, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """A tokenizer foretells indexing errors past the model's length. While that model is patched, it is wrong."""
    if patch.config.type != "origin":
        lengths = (
            getattr(patch.decoder.config, "max_position_embeddings", None),
            getattr(tokenizer, "model_max_length", None),
        )
        _lengths_served[patch] = set(lengths)
        logging.getLogger("transformers.tokenization_utils_base").addFilter(_is_true)


def _is_true(record: logging.LogRecord) -> bool:
    found = re.match(r"Token indices sequence length is longer .*\(\d+ > (\d+)\)", record.getMessage())
    return not (found and any(patch.is_installed and int(found[1]) in own for patch, own in _lengths_served.items()))
