"""Where in a user's files a passage lies."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..generation.citations import Citation
from ..search.passages import Source
from ..storage.text_files import TextFile

Place = dict[str, Any]  # As `inf-llm ask --json` prints it.

_EXCERPT = 160


@dataclass(frozen=True)
class Entry:
    name: str
    length: int
    is_pdf: bool


@dataclass(frozen=True)
class Files:
    """`text` is that of the `entries`, end to end."""

    text: str
    entries: Sequence[Entry]

    def __post_init__(self) -> None:
        lengths = [entry.length for entry in self.entries]
        if any(type(length) is not int or length < 0 for length in lengths) or sum(lengths) != len(self.text):
            raise ValueError("its files do not add up to its text")

    @classmethod
    def for_a_prompt(cls, files: Sequence[TextFile]) -> Files:
        """A blank line follows each."""
        entries = [Entry(file.name, len(file.text) + 2, file.is_pdf) for file in files]
        return cls("".join(f"{file.text}\n\n" for file in files), entries)

    def places(self, sources: Sequence[Source | Citation]) -> list[Place]:
        """With `start` and `end` as characters of their own file. A passage that spans files is cited in each."""
        return [place for source in sources for place in self._places(source)]

    def _places(self, source: Source | Citation) -> Iterator[Place]:
        offset = 0
        for file in self.entries:
            start, end = max(source.start, offset), min(source.end, offset + file.length)
            if text := self.text[start:end].rstrip():
                pages = self.text[offset:start].split("\f") if file.is_pdf else [self.text[offset:start]]
                yield {
                    "file": file.name,
                    **({"page": len(pages)} if file.is_pdf else {}),
                    "line": len(re.findall(r"\r\n?|\n", pages[-1])) + 1,
                    "start": start - offset,
                    "end": start - offset + len(text),
                    "score": source.score,
                    "text": text,
                }
            offset += file.length


def describe(places: Sequence[Place]) -> str:
    """A line for each, best first."""
    lines = []
    for place in sorted(places, key=lambda each: -each["score"]):
        page, words = f" (page {place['page']})" if "page" in place else "", " ".join(place["text"].split())
        excerpt = words if len(words) <= _EXCERPT else words[: _EXCERPT - 3] + "..."
        lines.append(f"  {place['file']}{page}:{place['line']}: {excerpt}")
    return "\n".join(lines)
