"""A patched model's means of finding passages: its tokenizer and its retrieval heads, each got when first needed."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence

from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from ..search.heads import Head
from .anatomy import evaluating
from .calibration import calibrate, retrieval_heads
from .fingerprint import Fingerprint
from .reader import Reader
from .tokens import encode_text, marker_tokens, spell, with_backend

logger = logging.getLogger("inf_llm")


class ModelFinder:
    """A Finder. With no tokenizer there is nothing to calibrate on, and each id counts as a word."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._model, self._given = model, tokenizer

    @functools.cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        tokenizer, name = self._given, self._model.config.name_or_path
        if tokenizer is None and name:
            try:
                tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            except (OSError, ValueError, ImportError) as error:
                logger.info("the tokenizer of %s cannot be loaded: %s", name, error)
        tokenizer = with_backend(tokenizer)
        # A folder with no tokenizer files may still give a tokenizer, which then has only special tokens.
        if hasattr(tokenizer, "backend_tokenizer") and encode_text(tokenizer, "a b c") and len(tokenizer or ()) > 32:
            return tokenizer
        logger.warning("passages are found by token ids alone; patch_hf(model, tokenizer=...) would find them better")
        return None

    @functools.cached_property
    def heads(self) -> Sequence[Head]:
        if self.tokenizer is None:
            return ()
        with evaluating(self._model):
            reader = Reader(self._model, self.tokenizer)
            if self._model.get_output_embeddings() is None:  # A fingerprint is made of logits.
                return calibrate(reader)
            return retrieval_heads(reader, Fingerprint.of(self._model, self.tokenizer))

    @property
    def separator(self) -> Sequence[int]:
        return () if self.tokenizer is None else encode_text(self.tokenizer, "\n\n")

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(() if self.tokenizer is None else marker_tokens(self.tokenizer).values())

    def spell(self, ids: Sequence[int], start: int, stop: int) -> str:
        if self.tokenizer is None:
            return "".join(f"{token:06} " for token in ids[start:stop])
        return spell(self.tokenizer, ids, start, stop)

    def queries(self, questions: Sequence[Sequence[int]], heads: Sequence[Head]) -> list[Tensor]:
        with evaluating(self._model):
            return Reader(self._model, self.tokenizer).queries(questions, heads)
