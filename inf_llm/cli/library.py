"""A user's files as one document: keeps their indexes, and says where a passage lies."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..document.document import Document, heads_of, join_documents, load_document
from ..document.indexer import Indexer, check_text
from ..document.passages import Source
from ..storage.files import cache_folder
from .terminal import note, token_progress
from .text_files import TextFile

_LONG_READ = 20_000  # Characters.
_EXCERPT = 160


@dataclass(frozen=True)
class Shelved:
    name: str
    length: int
    is_pdf: bool


@dataclass(frozen=True)
class Library:
    """`document` has the text of `files`, end to end."""

    document: Document
    files: Sequence[Shelved]

    def __post_init__(self) -> None:
        if sum(file.length for file in self.files) != len(self.document.text) or any(
            type(file.length) is not int or file.length < 0 for file in self.files
        ):
            raise ValueError("its files do not add up to its text")

    def cite(self, source: Source) -> dict[str, Any]:
        """With `start` and `end` as characters of its own file."""
        offset = 0
        for file in self.files:
            if source.start < offset + file.length:
                break
            offset += file.length
        text = self.document.text
        pages = text[offset : source.start].split("\f") if file.is_pdf else [text[offset : source.start]]
        return {
            "file": file.name,
            **({"page": len(pages)} if file.is_pdf else {}),
            "line": len(re.findall(r"\r\n?|\n", pages[-1])) + 1,
            "start": source.start - offset,
            "end": source.end - offset,
            "score": source.score,
            "text": text[source.start : source.end],
        }


def describe(citations: Sequence[dict[str, Any]]) -> str:
    """A line for each, best first."""
    lines = []
    for citation in sorted(citations, key=lambda each: -each["score"]):
        page, words = f" (page {citation['page']})" if "page" in citation else "", " ".join(citation["text"].split())
        excerpt = words if len(words) <= _EXCERPT else words[: _EXCERPT - 3] + "..."
        lines.append(f"  {citation['file']}{page}:{citation['line']}: {excerpt}")
    return "\n".join(lines)


def shelve(model: Any, tokenizer: Any, files: Sequence[TextFile], keep: bool, onto: Library | None = None) -> Library:
    """Index the files, or with `keep` load the indexes of those that have not changed."""
    check_text("".join(file.text for file in files))
    indexer = Indexer(model, tokenizer, heads_of(onto.document) if onto else None)
    paths = [_index_path(file, indexer) for file in files]
    documents = [
        _load_if_current(path, file, indexer, model, tokenizer) if keep else None
        for path, file in zip(paths, files, strict=True)
    ]
    unread = "".join(file.text for file, document in zip(files, documents, strict=True) if document is None)
    if len(unread) > _LONG_READ:
        tokens, seconds, size = indexer.foretell(unread)
        duration = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
        note(f"reading about {tokens:,} tokens will take about {duration}, and {size / 1e6:,.0f} MB for the index")
    done = 0
    with token_progress("reading", delay=0.5) as progress:
        for i, file in enumerate(files):
            if documents[i] is None:
                # Later files are not yet tokenized, so their size is judged by this one's.
                def report(read: int, total: int, before: int = done, size: int = len(file.text)) -> None:
                    progress(before * total // size + read, len(unread) * total // size)

                documents[i] = document = Document(model, tokenizer, indexer.heads, indexer.read(file.text, report))
                done += len(file.text)
                if keep:
                    _keep(document, paths[i])
    parts = [part for part in (onto and onto.document, *documents) if part]
    shelved = [Shelved(file.name, len(file.text), file.is_pdf) for file in files]
    return Library(join_documents(parts), [*(onto.files if onto else ()), *shelved])


def _index_path(file: TextFile, indexer: Indexer) -> Path:
    """By the file's path, so that a new version replaces the old one's index."""
    name = hashlib.sha256(os.fsencode(file.path or "")).hexdigest()[:24]
    return cache_folder() / "documents" / f"{name}-{indexer.fingerprint.key}.safetensors"


def _load_if_current(path: Path, file: TextFile, indexer: Indexer, model: Any, tokenizer: Any) -> Document | None:
    with suppress(OSError, ValueError):
        document = load_document(path, model, tokenizer, indexer.fingerprint)
        if document.text == file.text and heads_of(document) == indexer.heads:
            return document
        note(f"{file.name} has changed since it was last read")
    return None


def _keep(document: Document, path: Path) -> None:
    try:
        document.save(path)
    except OSError as error:
        note(f"inf-llm: the index cannot be kept: {error}")
