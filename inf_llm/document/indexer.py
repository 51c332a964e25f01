"""Turns texts into indexes for one model, and estimates the cost."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..cache.allocators import HOST
from ..cache.footprint import require_room
from ..generation.prompts import encode_text, require_unicode
from ..generation.running_batch import Progress
from ..hf.fingerprint import Fingerprint
from .calibration import retrieval_heads
from .index import Index, tokenize
from .reader import Head, Reader

MAX_TEXT_CHARS = 2**26
_TRIAL_TOKENS = 1024


class Indexer:
    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, heads: list[Head] | None = None
    ) -> None:
        self.fingerprint = Fingerprint.of(model, tokenizer)
        self._reader = Reader(model, tokenizer)
        if heads is not None:
            self.heads = heads

    @functools.cached_property
    def heads(self) -> list[Head]:
        return retrieval_heads(self._reader, self.fingerprint)

    def read(self, text: str, progress: Progress | None = None) -> Index:
        check_text(text)
        ids, starts = tokenize(self._reader.tokenizer, text)
        require_room({HOST: self._bytes(len(ids))}, "split the text")

        def chunks() -> Iterator[Tensor]:
            done = 0
            for keys in self._reader.keys(ids, self.heads):
                done += keys.shape[1]
                if progress:
                    progress(done, len(ids))
                yield keys

        return Index.build(text, starts, chunks(), self._reader.index_shape(self.heads))

    def estimate_cost(self, text: str) -> tuple[int, float, int]:
        """About how many tokens, seconds and bytes `read` will take, from a trial on a part of the text."""
        sample = text[len(text) // 3 :][: 2**16]
        ids, heads = encode_text(self._reader.tokenizer, sample), self.heads
        tokens, start = len(ids) * len(text) // len(sample), time.perf_counter()
        list(self._reader.keys(ids[:_TRIAL_TOKENS], heads))
        return tokens, (time.perf_counter() - start) * tokens / max(len(ids[:_TRIAL_TOKENS]), 1), self._bytes(tokens)

    def _bytes(self, tokens: int) -> int:
        kv_heads, head_dim = self._reader.index_shape(self.heads)
        return tokens * kv_heads * (head_dim + 2)


def check_text(text: str) -> None:
    if not isinstance(text, str) or not text.strip():
        raise ValueError("a document must be a string that is not empty")
    if len(text) > MAX_TEXT_CHARS:
        raise ValueError(f"the document has {len(text):,} characters, and the limit is {MAX_TEXT_CHARS:,}")
    require_unicode(text)
