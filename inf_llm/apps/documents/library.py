"""A user's files as one document. It keeps their indexes, and holds one version of each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...display.progress import within
from ...hf.heads.fingerprint import Fingerprint
from ...search.heads import BLOCK_SIZE
from ...search.index import TextIndex
from ...storage.formats import DOCUMENT
from ...storage.tensor_file import loading_tensors, save_tensors
from ..readers.text_files import TextFile
from . import index_cache
from .document import Document, export_index, restore_index, would_skim
from .finding import Finder
from .indexer import Indexer, check_text, index_words
from .places import Entry, Files
from .ranker import Ranker
from .reporting import Reporter, spoken_duration

_LONG_READ = 5000  # Tokens.


@dataclass(frozen=True)
class Library:
    document: Document
    files: Files

    def __post_init__(self) -> None:
        _name_files(self.document.finder, self.files)


def skimmed(
    tokenizer: PreTrainedTokenizerBase, files: Sequence[TextFile], ranker: Ranker | None
) -> tuple[Finder, Files]:
    """For finding passages before there is a model."""
    index = TextIndex.join([index_words(tokenizer, file.text) for file in files])
    finder = Finder(index, ranker=ranker)
    places = Files(index.text, list(map(Entry.of, files)))
    _name_files(finder, places)
    return finder, places


def _name_files(finder: Finder, files: Files) -> None:
    finder.name_files([entry.name for entry in files.entries], [len(entry.gaps) for entry in files.entries])


@dataclass(frozen=True)
class Librarian:
    """With `keep`, indexes are stored, and used while their files stay the same. `skim` is None to go by the size."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    reporter: Reporter
    keep: bool
    skim: bool | None = None
    ranker: Ranker | None = None

    def index(self, files: Sequence[TextFile], onto: Library | None = None) -> Library:
        """They join those that it already has."""
        held = dict(zip(onto.files.entries, onto.document.index.split(), strict=True)) if onto else {}
        check_text("".join([*(part.text for part in held.values()), *(file.text for file in files)]) or ".")
        parts = [index_words(self.tokenizer, file.text) for file in files]
        tokens = BLOCK_SIZE * sum(part.num_blocks for part in (*held.values(), *parts))
        skims = would_skim(self.model, tokens, self.reporter) if self.skim is None else self.skim
        if not (skims or any(part.is_skimmed for part in held.values())):
            indexer = Indexer(self.model, self.tokenizer, onto.document.index.keys if onto else None)
            parts = self._read(files, parts, indexer)
        return self._library(held | dict(zip(map(Entry.of, files), parts, strict=True)))

    def without(self, library: Library, is_gone: Callable[[Entry], bool]) -> Library | None:
        if not any(map(is_gone, library.files.entries)):
            return library
        held = zip(library.files.entries, library.document.index.split(), strict=True)
        kept = {entry: part for entry, part in held if not is_gone(entry)}
        return self._library(kept) if kept else None

    def _library(self, parts: Mapping[Entry, TextIndex]) -> Library:
        index = TextIndex.join(list(parts.values()))
        return Library(Document(self.model, self.tokenizer, index, self.ranker), Files(index.text, list(parts)))

    def _read(self, files: Sequence[TextFile], parts: Sequence[TextIndex], indexer: Indexer) -> list[TextIndex]:
        indexes = [self._stored(file, indexer) for file in files]
        unread = {number: parts[number] for number, index in enumerate(indexes) if index is None}
        blocks = sum(part.num_blocks for part in unread.values())
        total = blocks * BLOCK_SIZE
        if total > _LONG_READ:
            duration = spoken_duration(indexer.seconds_for(list(unread.values())))
            size = blocks * indexer.bytes_per_block / 1e6
            self.reporter.note(f"reading {total:,} tokens will take about {duration}, and {size:,.0f} MB for the index")
        done = 0
        with self.reporter.progress() as progress:
            for number, part in unread.items():
                indexes[number] = index = indexer.read(part, within(progress, done, total))
                done += part.num_blocks * BLOCK_SIZE
                self._store(files[number], index)
        if self.keep:
            index_cache.trim(index_cache.limit())
        return list(filter(None, indexes))

    @functools.cached_property
    def _fingerprint(self) -> Fingerprint:
        return Fingerprint.of(self.model, self.tokenizer)

    def _keeps(self, file: TextFile) -> bool:
        """What came through a pipe was never on disk, and may not be meant to be."""
        return self.keep and file.stamp is not None and bool(file.text)

    def _stored(self, file: TextFile, indexer: Indexer) -> TextIndex | None:
        if not self._keeps(file):
            return None
        with suppress(OSError, ValueError), loading_tensors(self._path(file), DOCUMENT) as (fields, tensors):
            self._fingerprint.require_same(fields["model"])
            index = restore_index(self.model, self.tokenizer, (fields, tensors))
            if index.text == file.text and index.keys.heads == indexer.empty.heads:
                self._path(file).touch()
                return index
            self.reporter.note(f"{file.name} has changed since it was last read")
        return None

    def _store(self, file: TextFile, index: TextIndex) -> None:
        if not self._keeps(file):
            return
        fields, tensors = export_index(index, self.model)
        try:
            self._path(file).unlink(missing_ok=True)  # It is ours, even if it is damaged.
            save_tensors(
                self._path(file),
                DOCUMENT,
                (fields | {"model": self._fingerprint.fields, "source": str(file.path)}, tensors),
            )
        except OSError as error:
            self.reporter.note(f"the index cannot be kept: {error}")

    def _path(self, file: TextFile) -> Path:
        return index_cache.path_for(file.path or Path(), self._fingerprint.key)
