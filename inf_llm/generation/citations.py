"""From the token ranges that a row read again to places in the user's own strings."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from transformers import PreTrainedTokenizerBase

from ..hf.text.tokens import marker_tokens, spell
from ..rows.history import History
from ..search.heads import BLOCK_SIZE


@dataclass(frozen=True)
class Citation:
    """`text` was read again. It is `[start:end]` of a raw prompt, or of the content of message number `message`."""

    start: int
    end: int
    score: float
    text: str
    message: int | None = None


def cite(
    tokenizer: PreTrainedTokenizerBase, history: History, given: str | Sequence[str] | None
) -> tuple[Citation, ...]:
    """`given` is the raw prompt, the messages' contents, or None for the row's text. What it lacks is left out."""
    if not (history.ids and history.sources):
        return ()
    ids = history.ids.all()
    index = history.index
    sources = history.sources
    if given is None:
        given = index.text + spell(tokenizer, ids, index.num_blocks * BLOCK_SIZE, len(ids))
    texts = [given] if isinstance(given, str) else given
    markers = set(marker_tokens(tokenizer).values())
    citations = []
    for source in sources:
        for is_marker, run in groupby(range(source.start, source.end), lambda at: ids[at] in markers):
            tokens = list(run)
            passage = spell(tokenizer, ids, tokens[0], tokens[-1] + 1)
            if not is_marker and (found := _locate(passage, texts, tokens[0] / len(ids))):
                number, start, text = found
                message = None if isinstance(given, str) else number
                citations.append(Citation(start, start + len(text), source.score, text, message))
    return tuple(sorted(citations, key=lambda citation: (citation.message or 0, citation.start)))


def _locate(passage: str, texts: Sequence[str], depth: float) -> tuple[int, int, str] | None:
    """Which text holds it, where, and how much of it. Of several places, that nearest to this `depth` in them all."""
    offsets = list(accumulate(map(len, texts), initial=0))
    # A template may put a role's name on the line before a message.
    for part in filter(None, (passage.strip(), passage.partition("\n")[2].strip())):
        hits = [
            (number, hit.start()) for number, text in enumerate(texts) for hit in re.finditer(re.escape(part), text)
        ]
        if hits:
            number, start = min(hits, key=lambda hit: abs(offsets[hit[0]] + hit[1] - depth * offsets[-1]))
            return number, start, part
    return None
