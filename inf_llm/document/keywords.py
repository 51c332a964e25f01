"""The baseline: passages found by their words alone."""

from __future__ import annotations

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from ..hf.tokens import tokenize
from ..search.index import BLOCK_SIZE
from ..search.passages import Source, choose_passages
from ..search.words import Words


def keyword_search(
    tokenizer: PreTrainedTokenizerBase, text: str, questions: Sequence[str], max_source_chars: int
) -> list[list[Source]]:
    """As `Document.find`, with the same blocks and passages, but no heads."""
    edges = [*tokenize(tokenizer, text, BLOCK_SIZE)[1], len(text)]
    words = Words(text, edges)
    return [choose_passages(text, edges, [0, len(text)], words.match(each)[0], max_source_chars) for each in questions]
