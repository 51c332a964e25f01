"""A prompt's view as text: what was pinned, what was searched for, and what was read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from transformers import PreTrainedTokenizerBase

from ..hf.text.markup import markup_of
from ..hf.text.tokens import decode, spell
from ..rows.context_manager import ContextManager
from ..view.turns import Turns
from .explanation import Explanation

_HEADINGS = {"pinned": "always in view", "found": "a source", "retrieved": "retrieved by most heads"}


@dataclass(frozen=True)
class Excerpt:
    """Tokens `start` to `end`, of the prompt's turn number `turn`. `kind` is pinned, found or retrieved."""

    kind: str
    turn: int
    role: str
    start: int
    end: int
    text: str


@dataclass(frozen=True)
class ViewText:
    """`queries` were searched for, the likeliest first. `evidence` says of each quotation whether it was seen."""

    tokens: int
    queries: Sequence[str]
    excerpts: Sequence[Excerpt]
    evidence: dict[str, bool]

    @classmethod
    def of(
        cls, tokenizer: PreTrainedTokenizerBase, row: ContextManager, ids: Sequence[int], evidence: Sequence[str]
    ) -> ViewText:
        view = row.view
        seen = Explanation.of(row)
        if evidence:
            whole = spell(tokenizer, ids, 0, len(ids))
            if absent := [quotation for quotation in evidence if not quotation.strip() or quotation not in whole]:
                raise ValueError(f"the evidence {absent[0]!r:.60} is not in the prompt")
        queries = [
            " ".join(spell(tokenizer, ids, part.start, part.stop).strip() for part in query)
            for query in (view.queries if view else ())
        ]
        excerpts = list(_excerpts(tokenizer, ids, seen))
        return cls(len(ids), queries, excerpts, seen.has_seen(tokenizer, ids, evidence))

    def __str__(self) -> str:
        lines = [f"The prompt has {self.tokens:,} tokens."]
        lines += [f"Searched for: {query}" for query in self.queries] or ["Nothing was searched for."]
        for quotation, is_seen in self.evidence.items():
            lines.append(f"Evidence {'seen' if is_seen else 'NOT seen'}: {quotation}")
        for excerpt in self.excerpts:
            speaker = f"turn {excerpt.turn + 1}, {excerpt.role}: " if excerpt.role else ""
            lines.append(f"\n[{speaker}tokens {excerpt.start:,} to {excerpt.end:,}, {_HEADINGS[excerpt.kind]}]")
            lines += [f"  {line}" for line in excerpt.text.strip("\n").split("\n")]
        return "\n".join(lines)


def _excerpts(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], seen: Explanation) -> Iterator[Excerpt]:
    """The template's own tokens are left out."""
    turns = Turns(ids, markup_of(tokenizer))
    kinds = {token: "retrieved" for each in seen.mostly_seen() for token in range(*each)}
    kinds |= {token: "found" for source in seen.sources for token in range(source.start, source.end)}
    kinds |= {token: "pinned" for each in (seen.sinks, *seen.pinned, seen.window) for token in range(*each)}
    for (kind, number), run in groupby(range(len(ids)), lambda token: (kinds.get(token), turns.number_at(token))):
        turn = turns[number]
        tokens = [token for token in run if token in turn.body]
        if kind and tokens:
            header = [ids[at] for at in turn.header]
            role = decode(tokenizer, [token for token in header if token not in turns.markup.markers]).strip()
            start, end = tokens[0], tokens[-1] + 1
            yield Excerpt(
                kind, number, role or decode(tokenizer, header), start, end, spell(tokenizer, ids, start, end)
            )
