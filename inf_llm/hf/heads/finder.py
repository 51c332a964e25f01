"""A model's means of finding passages: its tokenizer and its retrieval heads, each got when first needed."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from ...display.progress import Work
from ...search.heads import Head, HeadKeys, Part
from ...search.index import TextIndex
from ...view.requests import by_nearness
from ...view.turns import Markup
from ..model.anatomy import evaluating
from ..text.markup import markup_of
from ..text.tokens import encode_text, spell, with_backend
from .calibration import request_heads, retrieval_heads
from .fingerprint import Fingerprint
from .lower_layers import LowerLayers

logger = logging.getLogger("inf_llm")
_calibration_lock = threading.RLock()


Heads = Sequence[Head]
Calibration = Callable[[LowerLayers, Fingerprint | None], Work[list[Head]]]


class ModelFinder:
    """A Finder. With no tokenizer there is nothing to calibrate on, and each id counts as a word."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._model = model
        self._given = tokenizer
        self._unfinished: dict[Calibration, Work[list[Head]]] = {}
        self._calibrated: dict[Calibration, Heads] = {}

    def __getstate__(self) -> dict[str, object]:
        """A copy of the model begins an unfinished calibration again."""
        return vars(self) | {"_unfinished": {}}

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

    def calibrating(self, with_keys: bool) -> Iterator[None]:
        yield from self._calibrating(request_heads)
        if with_keys:
            yield from self._calibrating(retrieval_heads)

    def _calibrating(self, kind: Calibration) -> Iterator[None]:
        """Rows that wait for it take turns at one calibration."""
        while kind not in self._calibrated and self.tokenizer is not None:
            yield
            with _calibration_lock, evaluating(self._model):
                if kind not in self._calibrated:
                    self._calibrate_a_little(kind)

    def _calibrate_a_little(self, kind: Calibration) -> None:
        work = self._unfinished.pop(kind, None) or self._begin(kind)  # One that raises is begun again.
        try:
            next(work)
        except StopIteration as end:
            self._calibrated[kind] = end.value
        else:
            self._unfinished[kind] = work

    def _begin(self, kind: Calibration) -> Work[list[Head]]:
        has_logits = self._model.get_output_embeddings() is not None  # A fingerprint is made of them.
        return kind(self._lower(), Fingerprint.of(self._model, self.tokenizer) if has_logits else None)

    def _heads(self, kind: Calibration) -> Heads:
        for _ in self._calibrating(kind):
            pass
        return self._calibrated.get(kind, ())

    def _lower(self) -> LowerLayers:
        return LowerLayers(self._model, self.tokenizer)

    @property
    def markup(self) -> Markup:
        return Markup() if self.tokenizer is None else markup_of(self.tokenizer)

    def spell(self, ids: Sequence[int], start: int, stop: int) -> str:
        if self.tokenizer is None:
            return "".join(map("{:06} ".format, ids[start:stop]))
        return spell(self.tokenizer, ids, start, stop)

    def empty_keys(self) -> HeadKeys:
        heads = self._heads(retrieval_heads)
        return HeadKeys.empty(heads, self._lower().runner.layers) if heads else HeadKeys()

    def keys(self, index: TextIndex, runs: Sequence[range]) -> list[Part]:
        with evaluating(self._model):
            return self._lower().keys_of_blocks(index, runs)

    def queries(self, texts: Sequence[str], heads: Heads) -> list[Tensor]:
        with evaluating(self._model):
            return self._lower().queries([encode_text(self.tokenizer, text or " ") for text in texts], heads)

    def probe(self, ids: Sequence[int]) -> Sequence[float]:
        if not (heads := self._heads(request_heads)):
            return by_nearness(ids)
        with evaluating(self._model):
            attention = self._lower().attention(ids, heads).mean(0)
        shares: list[float] = attention.nan_to_num().tolist()  # A model that overflows is reported by its logits.
        return shares
