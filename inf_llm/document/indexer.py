"""Turns texts into indexes for one model, and estimates the cost."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..cache.allocators import HOST
from ..cache.footprint import require_room
from ..hf.calibration import retrieval_heads
from ..hf.fingerprint import Fingerprint
from ..hf.notices import Progress
from ..hf.reader import Reader
from ..hf.tokens import encode_text, require_unicode, tokenize
from ..search.heads import BLOCK_SIZE, Head, kv_heads
from ..search.index import TextIndex
from ..storage.text_files import MAX_TEXT_CHARS

_TRIAL_TOKENS = 1024


class Indexer:
    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, heads: Sequence[Head] | None = None
    ) -> None:
        self.fingerprint = Fingerprint.of(model, tokenizer)
        self._reader = Reader(model, tokenizer)
        if heads is not None:
            self.heads = heads

    @functools.cached_property
    def heads(self) -> Sequence[Head]:
        return retrieval_heads(self._reader, self.fingerprint)

    def read(self, text: str, progress: Progress | None = None) -> TextIndex:
        check_text(text)
        ids, starts = tokenize(self._reader.tokenizer, text, BLOCK_SIZE)
        require_room({HOST: self._bytes(len(ids))}, "split the text")
        return TextIndex(text, [*starts, len(text)], [0, len(text)], self._reader.index(ids, self.heads, progress))

    def estimate_cost(self, text: str) -> tuple[int, float, int]:
        """About how many tokens, seconds and bytes `read` will take, from a trial on a part of the text."""
        sample = text[len(text) // 3 :][: 2**16]
        ids, heads = encode_text(self._reader.tokenizer, sample), self.heads
        tokens, start = len(ids) * len(text) // len(sample), time.perf_counter()
        self._reader.index(ids[:_TRIAL_TOKENS], heads)
        return tokens, (time.perf_counter() - start) * tokens / max(len(ids[:_TRIAL_TOKENS]), 1), self._bytes(tokens)

    def _bytes(self, tokens: int) -> int:
        layers = self._reader.runner.layers
        return tokens * sum(layers[head.layer].head_dim + 2 for head in kv_heads(self.heads, layers))


def check_text(text: str) -> None:
    if not isinstance(text, str) or not text.strip():
        raise ValueError("a document must be a string that is not empty")
    if len(text) > MAX_TEXT_CHARS:
        raise ValueError(f"the document has {len(text):,} characters, and the limit is {MAX_TEXT_CHARS:,}")
    require_unicode(text)
