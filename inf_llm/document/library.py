"""A user's files as one document: keeps their indexes."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..hf.notices import Progress
from ..search.index import TextIndex
from ..storage.files import cache_folder
from ..storage.text_files import TextFile
from .document import Document, load_document
from .indexer import Indexer, check_text
from .places import Entry, Files

_LONG_READ = 20_000  # Characters.


@dataclass(frozen=True)
class Reporter:
    """How a front end shows a remark, and the progress of a long read."""

    note: Callable[[str], None]
    progress: Callable[[], AbstractContextManager[Progress]]


@dataclass(frozen=True)
class Library:
    document: Document
    files: Files


def index_files(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    files: Sequence[TextFile],
    keep: bool,
    reporter: Reporter,
    onto: Library | None = None,
) -> Library:
    """Index the files, or with `keep` load the indexes of those that have not changed."""
    check_text("".join(file.text for file in files))
    indexer = Indexer(model, tokenizer, onto.document.index.keys.heads if onto else None)
    paths = [_index_path(file, indexer) for file in files]
    documents = [
        _load_if_current(path, file, indexer, model, tokenizer, reporter) if keep else None
        for path, file in zip(paths, files, strict=True)
    ]
    unread = "".join(file.text for file, document in zip(files, documents, strict=True) if document is None)
    if len(unread) > _LONG_READ:
        tokens, seconds, size = indexer.estimate_cost(unread)
        duration = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
        reporter.note(
            f"reading about {tokens:,} tokens will take about {duration}, and {size / 1e6:,.0f} MB for the index"
        )
    done = 0
    with reporter.progress() as progress:
        for i, file in enumerate(files):
            if documents[i] is None:
                # Later files are not yet tokenized, so their size is judged by this one's.
                def report(read: int, total: int, before: int = done, size: int = len(file.text)) -> None:
                    progress(before * total // size + read, len(unread) * total // size)

                documents[i] = document = Document(model, tokenizer, indexer.read(file.text, report))
                done += len(file.text)
                if keep:
                    _keep(document, paths[i], reporter)
    indexes = [part.index for part in (onto and onto.document, *documents) if part]
    entries = [Entry(file.name, len(file.text), file.is_pdf) for file in files]
    index = TextIndex.join(indexes) if len(indexes) > 1 else indexes[0]
    return Library(
        Document(model, tokenizer, index), Files(index.text, [*(onto.files.entries if onto else ()), *entries])
    )


def _index_path(file: TextFile, indexer: Indexer) -> Path:
    """By the file's path, so that a new version replaces the old one's index."""
    name = hashlib.sha256(os.fsencode(file.path or "")).hexdigest()[:24]
    return cache_folder() / "documents" / f"{name}-{indexer.fingerprint.key}.safetensors"


def _load_if_current(
    path: Path,
    file: TextFile,
    indexer: Indexer,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    reporter: Reporter,
) -> Document | None:
    with suppress(OSError, ValueError):
        document = load_document(path, model, tokenizer, indexer.fingerprint)
        if document.text == file.text and document.index.keys.heads == indexer.heads:
            return document
        reporter.note(f"{file.name} has changed since it was last read")
    return None


def _keep(document: Document, path: Path, reporter: Reporter) -> None:
    try:
        document.save(path)
    except OSError as error:
        reporter.note(f"the index cannot be kept: {error}")
