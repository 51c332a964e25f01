"""Turns texts into indexes for one model, and estimates the cost."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...cache.allocators import HOST
from ...cache.footprint import require_room
from ...display.progress import Progress, unwatched
from ...hf.heads.finder import ModelFinder
from ...hf.patching.runner import Runner
from ...hf.text.tokens import require_unicode, tokenize
from ...search.heads import BLOCK_SIZE, HeadKeys
from ...search.index import TextIndex
from ...search.reading import reading_all
from ...settings.limits import CHUNK_SIZE
from ..readers.allowance import MAX_TEXT_CHARS


def index_words(tokenizer: PreTrainedTokenizerBase, text: str) -> TextIndex:
    """No layer runs on the text."""
    _, starts = tokenize(tokenizer, text, BLOCK_SIZE)
    return TextIndex(text, [*starts, len(text)] if text else [0], [0, len(text)])


class Indexer:
    """Reads with the heads of some `keys`, or else with the model's own."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, keys: HeadKeys | None = None
    ) -> None:
        self._finder = ModelFinder(model, tokenizer)
        self.empty = replace(keys, parts=()) if keys and keys.heads else self._finder.empty_keys()
        head_dim = Runner(model, {}).layers[self.empty.heads[0].layer].head_dim
        self.bytes_per_block = BLOCK_SIZE * len(set(self.empty.rows)) * (head_dim + 2)

    def read(self, words: TextIndex, progress: Progress = unwatched) -> TextIndex:
        require_room(lambda: {HOST: words.num_blocks * self.bytes_per_block}, "skim the text, or split it")
        index = words.with_keys(self.empty)
        for index in reading_all(words.with_keys(self.empty), self._finder.keys):
            progress(index.keys.num_blocks * BLOCK_SIZE, index.num_blocks * BLOCK_SIZE)
        return index

    def seconds_for(self, texts: Sequence[TextIndex]) -> float:
        """From a trial on a part of the longest."""
        trial = max(texts, key=lambda index: index.num_blocks).head(CHUNK_SIZE // BLOCK_SIZE // 2)
        began = time.perf_counter()
        self.read(trial)
        return (time.perf_counter() - began) * sum(index.num_blocks for index in texts) / trial.num_blocks


def check_text(text: str) -> None:
    if not isinstance(text, str) or not text.strip():
        raise ValueError("a document must be a string that is not empty")
    if len(text) > MAX_TEXT_CHARS:
        raise ValueError(f"the document has {len(text):,} characters, and the limit is {MAX_TEXT_CHARS:,}")
    require_unicode(text)
