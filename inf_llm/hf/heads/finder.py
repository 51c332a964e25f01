"""A patched model's means of finding passages: its tokenizer and its retrieval heads, each got when first needed."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from ...display.progress import Work
from ...search.heads import Head, Part, quantise
from ...view.requests import Probe
from ...view.turns import Markup
from ..model.anatomy import evaluating
from ..text.markup import markup_of
from ..text.tokens import encode_text, spell, with_backend
from .calibration import request_heads, retrieval_heads
from .facts import IDLE_REQUEST
from .fingerprint import Fingerprint
from .lower_layers import LowerLayers

logger = logging.getLogger("inf_llm")
_calibration_lock = threading.RLock()


class _Calibrated(NamedTuple):
    heads: Sequence[Head]
    request_heads: Sequence[Head]


class ModelFinder:
    """A Finder. With no tokenizer there is nothing to calibrate on, and each id counts as a word."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._model = model
        self._given = tokenizer
        self._calibration: Work[_Calibrated] | None = None
        self._calibrated: _Calibrated | None = None
        self._idle_queries: dict[tuple[Head, ...], Tensor] = {}

    def __getstate__(self) -> dict[str, object]:
        """A copy of the model begins an unfinished calibration again."""
        return vars(self) | {"_calibration": None}

    @functools.cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        tokenizer = self._given
        name = self._model.config.name_or_path
        if tokenizer is None and name:
            try:
                tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            except (OSError, ValueError, ImportError) as error:
                logger.info("the tokenizer of %s cannot be loaded: %s", name, error)
        tokenizer = with_backend(tokenizer)
        # A folder with no tokenizer files may still give a tokenizer, which then has only special tokens.
        if hasattr(tokenizer, "backend_tokenizer") and encode_text(tokenizer, "a b c") and len(tokenizer or ()) > 32:
            return tokenizer
        logger.warning("turns and passages are told by token ids alone; patch_hf(model, tokenizer=...) would do better")
        return None

    @property
    def heads(self) -> Sequence[Head]:
        return self._finished().heads

    def calibrating(self) -> Iterator[None]:
        """Rows that wait for it take turns at one calibration."""
        while self._calibrated is None and self.tokenizer is not None:
            yield
            with _calibration_lock, evaluating(self._model):
                if self._calibrated is None:
                    self._calibrate_a_little()

    def _calibrate_a_little(self) -> None:
        work = self._calibration or self._calibrate()
        self._calibration = None  # One that raises is begun again.
        try:
            next(work)
        except StopIteration as end:
            self._calibrated = end.value
        else:
            self._calibration = work

    def _calibrate(self) -> Work[_Calibrated]:
        lower = LowerLayers(self._model, self.tokenizer)
        has_logits = self._model.get_output_embeddings() is not None  # A fingerprint is made of them.
        fingerprint = Fingerprint.of(self._model, self.tokenizer) if has_logits else None
        heads = yield from retrieval_heads(lower, fingerprint)
        return _Calibrated(heads, (yield from request_heads(lower, fingerprint, max(heads).layer)))

    def _finished(self) -> _Calibrated:
        for _ in self.calibrating():
            pass
        return self._calibrated or _Calibrated((), ())

    @property
    def markup(self) -> Markup:
        return Markup() if self.tokenizer is None else markup_of(self.tokenizer)

    def spell(self, ids: Sequence[int], start: int, stop: int) -> str:
        if self.tokenizer is None:
            return "".join(map("{:06} ".format, ids[start:stop]))
        return spell(self.tokenizer, ids, start, stop)

    def read_keys(self, texts: Sequence[Sequence[int]], lead_in: int, heads: Sequence[Head]) -> list[Part]:
        with evaluating(self._model):
            return [quantise(keys[:, lead_in:]) for keys in LowerLayers(self._model, self.tokenizer).keys(texts, heads)]

    def idle_queries(self, heads: Sequence[Head]) -> Tensor:
        if (key := tuple(heads)) not in self._idle_queries:
            with evaluating(self._model):
                ids = encode_text(self.tokenizer, IDLE_REQUEST)
                (self._idle_queries[key],) = LowerLayers(self._model, self.tokenizer).queries([ids], heads)
        return self._idle_queries[key]

    def probe(self, ids: Sequence[int], heads: Sequence[Head]) -> Probe:
        looking = self._finished().request_heads
        with evaluating(self._model):
            return LowerLayers(self._model, self.tokenizer).probe(ids, looking, heads)
