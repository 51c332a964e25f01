"""From the token ranges that a reply drew on to places in the user's own strings."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from transformers import PreTrainedTokenizerBase

from ..hf.text.markup import markup_of
from ..hf.text.tokens import marker_tokens, spell
from ..rows.context_manager import ContextManager
from ..search.heads import BLOCK_SIZE
from ..search.selection import Source, union
from ..view.prompt import Prompt
from ..view.turns import Markup


@dataclass(frozen=True)
class Citation:
    """The reply drew on `text`. It is `[start:end]` of a raw prompt, or of the content of message number `message`."""

    start: int
    end: int
    score: float
    text: str
    message: int | None = None


def cite(
    tokenizer: PreTrainedTokenizerBase, history: ContextManager, given: str | Sequence[str] | None
) -> tuple[Citation, ...]:
    """`given` is the raw prompt, the messages' contents, or None for the row's text. What it lacks is left out."""
    sources = history.sources
    if not (history.ids and sources) or given == ():
        return ()
    ids = history.ids.all()
    index = history.index
    prompt = Prompt(ids, _markup(tokenizer), partial(spell, tokenizer))
    if history.cache.drawn is not None:
        sources = union(_in_whole_sentences(source, prompt, history.asked or len(ids)) for source in sources)
    if given is None:
        given = index.text + spell(tokenizer, ids, index.num_blocks * BLOCK_SIZE, len(ids))
    texts = [given] if isinstance(given, str) else given

    def located(tokens: range) -> tuple[int, int, str] | None:
        return _locate(prompt.text(tokens), texts, tokens.start / len(ids))

    citations = []
    for source in sources:
        for tokens in prompt.turns.texts_in(range(source.start, source.end)):
            # It may run into what a template wrote with no marker.
            whole = located(tokens)
            for number, start, text in [whole] if whole else filter(None, map(located, prompt.sentences(tokens))):
                message = None if isinstance(given, str) else number
                citations.append(Citation(start, start + len(text), source.score, text, message))
    return tuple(sorted(citations, key=lambda citation: (citation.message or 0, citation.start)))


def _markup(tokenizer: PreTrainedTokenizerBase) -> Markup:
    """Of a tokenizer that is written in Python, only the markers can be told."""
    if hasattr(tokenizer, "backend_tokenizer"):
        return markup_of(tokenizer)
    return Markup(frozenset(marker_tokens(tokenizer).values()))


def _in_whole_sentences(source: Source, prompt: Prompt, asked: int) -> Source:
    tokens = prompt.widened(range(source.start, source.end))
    return Source(tokens.start, min(tokens.stop, asked), source.score)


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
