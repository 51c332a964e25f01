"""The baseline: passages found by their words alone."""

from __future__ import annotations

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from ..hf.text.tokens import tokenize
from ..search.heads import BLOCK_SIZE
from ..search.index import TextIndex
from ..search.passages import Source, choose_passages


def keyword_search(
    tokenizer: PreTrainedTokenizerBase, text: str, questions: Sequence[str], max_source_chars: int
) -> list[list[Source]]:
    """As `Document.find`, with the same blocks and passages, but no heads."""
    index = TextIndex(text, [*tokenize(tokenizer, text, BLOCK_SIZE)[1], len(text)], [0, len(text)])
    return [choose_passages(index, index.words.match(question).scores, max_source_chars) for question in questions]
