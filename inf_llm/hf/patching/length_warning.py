"""A tokenizer foretells indexing errors past the model's length. While that model is patched, it is wrong."""

from __future__ import annotations

import logging
import re
import weakref

from transformers import PreTrainedTokenizerBase

from .patch import Patch

_WARNING = re.compile(r"Token indices sequence length is longer .*\(\d+ > (\d+)\)")
_lengths_served: weakref.WeakKeyDictionary[Patch, set[int | None]] = weakref.WeakKeyDictionary()


def hush_length_warning(patch: Patch, tokenizer: PreTrainedTokenizerBase | None) -> None:
    if patch.config.type == "origin":
        return
    _lengths_served[patch] = {
        getattr(patch.decoder.config, "max_position_embeddings", None),
        getattr(tokenizer, "model_max_length", None),
    }
    logging.getLogger("transformers.tokenization_utils_base").addFilter(_is_true)


def _is_true(record: logging.LogRecord) -> bool:
    found = _WARNING.match(record.getMessage())
    if not found:
        return True
    return not any(patch.is_installed and int(found[1]) in lengths for patch, lengths in _lengths_served.items())
