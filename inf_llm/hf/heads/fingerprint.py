"""Tells whether stored keys came from this model, by what it computes and by a sample of its weights."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...linears.quantized import is_quantized
from ...storage.json_files import Json
from ..model.anatomy import evaluating
from ..model.rope_probe import relative_error
from ..model.weight_samples import weight_digests
from ..patching.patch import find_patch
from ..patching.runner import Runner

_PROBE_TOKENS = 8
_SAMPLED_LOGITS = 128
_IN_FLOAT32 = 0.002  # How far the logits of one model may differ.


@dataclass(frozen=True)
class Fingerprint:
    """Stored in files, so the way it is computed is part of their formats."""

    name: str
    vocabulary: str
    dtype: str
    logits: list[float]
    weights: dict[str, str] = field(default_factory=dict)  # Older files have none.
    scaled_logits: list[float] | None = None  # Under the patch's `base` or `distance_scale`, as older files have them.
    is_quantized: bool = False  # It is not stored.

    @classmethod
    def of(cls, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Fingerprint:
        stock = Runner(model, {}, stock_rope=True)
        patch = find_patch(model)
        vocabulary = hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()
        dtype = str(stock.decoder.dtype).removeprefix("torch.")
        scaled = patch and patch.anatomy.layers != stock.layers
        scaled_logits = _probe(Runner(model, {})) if scaled else None
        name = model.config.name_or_path
        return cls(name, vocabulary, dtype, _probe(stock), weight_digests(model), scaled_logits, is_quantized(model))

    @property
    def fields(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in ("name", "vocabulary", "dtype", "logits", "weights")}

    @property
    def key(self) -> str:
        """Names a cache entry. Models that share it are told apart by `require_same`."""
        return hashlib.sha256(json.dumps([self.name, self.vocabulary]).encode()).hexdigest()[:16]

    def require_same(self, stored: Json) -> None:
        other = Fingerprint(**stored)
        tolerance = self._tolerance(other)
        comparable = (self.vocabulary, len(self.logits)) == (other.vocabulary, len(other.logits))
        errors = (
            relative_error(torch.FloatTensor(x), torch.FloatTensor(other.logits))
            for x in (self.logits, self.scaled_logits)
            if x
        )
        if not (comparable and any(error < tolerance for error in errors)):
            raise ValueError(f"it was made with another model or tokenizer ({other.name or 'unnamed'})")

    def _tolerance(self, other: Fingerprint) -> float:
        """Rounding moves logits as far as light training does, so it is allowed only between the same weights."""
        are_equal = [digest == other.weights[name] for name, digest in self.weights.items() if name in other.weights]
        if are_equal and not any(are_equal):
            return _IN_FLOAT32 if self.dtype == other.dtype == "float32" and not self.is_quantized else 0
        if self.is_quantized:  # Two ways of rounding to 8 bits differ by about 0.1, and two models by about 1.
            return 0.25
        return _IN_FLOAT32 if self.dtype == other.dtype == "float32" else 0.1


def _probe(runner: Runner) -> list[float]:
    ids = [runner.vocab_size * i // (_PROBE_TOKENS + 1) for i in range(1, _PROBE_TOKENS + 1)]
    with evaluating(runner.model):
        logits = runner.try_out(ids)
    sample = logits[:: max(len(logits) // _SAMPLED_LOGITS, 1)]
    return [round(x, 5) for x in (sample - sample.mean()).tolist()]
