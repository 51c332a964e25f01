"""Turns texts into indexes for one model, and estimates the cost."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..cache.allocators import HOST
from ..cache.footprint import require_room
from ..display.progress import Progress, finish
from ..hf.heads.calibration import retrieval_heads
from ..hf.heads.fingerprint import Fingerprint
from ..hf.heads.lower_layers import LowerLayers
from ..hf.text.tokens import encode_text, require_unicode, tokenize
from ..search.heads import BLOCK_SIZE, Head, HeadKeys, kv_heads
from ..search.index import TextIndex
from ..storage.text_files import MAX_TEXT_CHARS

_TRIAL_TOKENS = 1024
_SAMPLES = 64
_SAMPLE_CHARS = 2048


class Indexer:
    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, heads: Sequence[Head] | None = None
    ) -> None:
        self.fingerprint = Fingerprint.of(model, tokenizer)
        self._lower = LowerLayers(model, tokenizer)
        if heads is not None:
            self.heads = heads

    @functools.cached_property
    def heads(self) -> Sequence[Head]:
        return finish(retrieval_heads(self._lower, self.fingerprint))

    def read(self, text: str, progress: Progress | None = None) -> TextIndex:
        check_text(text)
        ids, starts = tokenize(self._lower.tokenizer, text, BLOCK_SIZE)
        require_room({HOST: self._bytes(len(ids))}, "split the text")
        return TextIndex(text, [*starts, len(text)], [0, len(text)], self._lower.index(ids, self.heads, progress))

    def skim(self, text: str) -> TextIndex:
        """No layer runs on the text."""
        check_text(text)
        _, starts = tokenize(self._lower.tokenizer, text, BLOCK_SIZE)
        keys = HeadKeys.empty(self.heads, self._lower.runner.layers)
        return TextIndex(text, [*starts, len(text)], [0, len(text)], keys)

    def estimate_tokens(self, text: str) -> int:
        """From samples all over the text."""
        stride = max(len(text) // _SAMPLES, _SAMPLE_CHARS)
        sample = "".join(text[at : at + _SAMPLE_CHARS] for at in range(0, len(text), stride))
        return len(encode_text(self._lower.tokenizer, sample)) * len(text) // len(sample)

    def estimate_cost(self, text: str, tokens: int) -> tuple[float, int]:
        """About how many seconds and bytes `read` will take, from a trial on a part of the text."""
        ids = encode_text(self._lower.tokenizer, text[len(text) // 3 :][: 8 * _TRIAL_TOKENS])[:_TRIAL_TOKENS]
        heads = self.heads
        start = time.perf_counter()
        self._lower.index(ids, heads)
        return (time.perf_counter() - start) * tokens / max(len(ids), 1), self._bytes(tokens)

    def _bytes(self, tokens: int) -> int:
        layers = self._lower.runner.layers
        return tokens * sum(layers[head.layer].head_dim + 2 for head in kv_heads(self.heads, layers))


def check_text(text: str) -> None:
    if not isinstance(text, str) or not text.strip():
        raise ValueError("a document must be a string that is not empty")
    if len(text) > MAX_TEXT_CHARS:
        raise ValueError(f"the document has {len(text):,} characters, and the limit is {MAX_TEXT_CHARS:,}")
    require_unicode(text)
