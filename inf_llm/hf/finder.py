"""A patched model's means of finding passages: its tokenizer and its retrieval heads, each got when first needed."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence

from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from ..search.heads import Head
from ..search.query import Probe
from ..search.turns import Markup
from .anatomy import evaluating
from .calibration import request_heads, retrieval_heads
from .facts import IDLE_REQUEST
from .fingerprint import Fingerprint
from .markup import markup_of
from .reader import Reader
from .tokens import encode_text, spell, with_backend

logger = logging.getLogger("inf_llm")


class ModelFinder:
    """A Finder. With no tokenizer there is nothing to calibrate on, and each id counts as a word."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._model, self._given = model, tokenizer
        self._request_heads: dict[int, Sequence[Head]] = {}  # By the last layer that is run.
        self._idle_queries: dict[tuple[Head, ...], Tensor] = {}
        self.has_warned = False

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
            return retrieval_heads(Reader(self._model, self.tokenizer), self._fingerprint)

    @functools.cached_property
    def _fingerprint(self) -> Fingerprint | None:
        """It is made of logits, so a model with no LM head has none."""
        has_logits = self._model.get_output_embeddings() is not None
        return Fingerprint.of(self._model, self.tokenizer) if has_logits else None

    @property
    def markup(self) -> Markup:
        return Markup() if self.tokenizer is None else markup_of(self.tokenizer)

    def spell(self, ids: Sequence[int], start: int, stop: int) -> str:
        if self.tokenizer is None:
            return "".join(f"{token:06} " for token in ids[start:stop])
        return spell(self.tokenizer, ids, start, stop)

    def read_keys(self, ids: Sequence[int], tokens: range, heads: Sequence[Head]) -> tuple[Tensor, Tensor]:
        with evaluating(self._model):
            return Reader(self._model, self.tokenizer).keys(ids, tokens, heads)

    def idle_queries(self, heads: Sequence[Head]) -> Tensor:
        if (key := tuple(heads)) not in self._idle_queries:
            with evaluating(self._model):
                ids = encode_text(self.tokenizer, IDLE_REQUEST)
                (self._idle_queries[key],) = Reader(self._model, self.tokenizer).queries([ids], heads)
        return self._idle_queries[key]

    def probe(self, ids: Sequence[int], heads: Sequence[Head]) -> Probe:
        with evaluating(self._model):
            reader, last_layer = Reader(self._model, self.tokenizer), max(heads).layer
            if last_layer not in self._request_heads:
                self._request_heads[last_layer] = request_heads(reader, self._fingerprint, last_layer)
            return reader.probe(ids, self._request_heads[last_layer], heads)
