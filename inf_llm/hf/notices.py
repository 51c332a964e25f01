"""What a user sees while a patched model reads a long prompt."""

from __future__ import annotations

import logging
import re
import sys
import weakref
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

Progress = Callable[[int, int], None]  # (given tokens read, given tokens in all)
Result = TypeVar("Result")
Work = Generator[tuple[int, int], None, Result]  # It yields its progress between passes, so that others may run.

_LONG_SECONDS = 5

_lengths_served: weakref.WeakKeyDictionary[Any, set[object]] = weakref.WeakKeyDictionary()


def finish(work: Work[Result], progress: Progress | None = None) -> Result:
    while True:
        try:
            done, total = next(work)
        except StopIteration as end:
            result: Result = end.value
            return result
        if progress:
            progress(done, total)


def with_a_bar(work: Work[Result], description: str) -> Work[Result]:
    """For work that no one asked for, and that may take minutes."""
    pace = 0.2 if sys.stderr.isatty() else 10
    with tqdm(desc=description, delay=_LONG_SECONDS, mininterval=pace, leave=False) as bar:
        while True:
            try:
                done, bar.total = next(work)
            except StopIteration as end:
                result: Result = end.value
                return result
            bar.update(done - bar.n)
            yield done, bar.total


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
