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
    ids, index, sources = history.ids.all(), history.index, history.sources
    if given is None:
        given = index.text + spell(tokenizer, ids, index.num_blocks * BLOCK_SIZE, len(ids))
    texts = [given] if isinstance(given, str) else given
    offsets, markers = list(accumulate(map(len, texts), initial=0)), set(marker_tokens(tokenizer).values())
    citations = []
    for source in sources:
        for is_marker, run in groupby(range(source.start, source.end), lambda at: ids[at] in markers):
            places = list(run)
            passage, near = spell(tokenizer, ids, places[0], places[-1] + 1), offsets[-1] * places[0] / len(ids)
            # A template may put a role's name on the line before a message.
            for text in () if is_marker else filter(None, map(str.strip, (passage, passage.partition("\n")[2]))):
                found = [(i, hit.start()) for i, own in enumerate(texts) for hit in re.finditer(re.escape(text), own)]
                if found:
                    i, start = min(found, key=lambda hit: abs(offsets[hit[0]] + hit[1] - near))
                    message = None if given is None or isinstance(given, str) else i
                    citations.append(Citation(start, start + len(text), source.score, text, message))
                    break
    return tuple(sorted(citations, key=lambda citation: (citation.message or 0, citation.start)))
