"""A user's files as one document. It keeps their indexes, and holds one version of each."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..search.index import TextIndex
from ..storage.files import cache_folder
from ..storage.text_files import TextFile
from .document import Document, load_document
from .indexer import Indexer, check_text
from .limits import SKIM_ABOVE_TOKENS
from .places import Entry, Files
from .reporting import Reporter, spoken_duration

_LONG_READ = 20_000  # Characters.


@dataclass(frozen=True)
class Library:
    document: Document
    files: Files

    def __post_init__(self) -> None:
        self.document.name_parts([entry.name for entry in self.files.entries])


@dataclass(frozen=True)
class Librarian:
    """With `keep`, indexes are stored, and used while their files stay the same. `skim` is None to go by the size."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    reporter: Reporter
    keep: bool
    skim: bool | None = None

    def index(self, files: Sequence[TextFile], onto: Library | None = None) -> Library:
        """A file that is already in the library takes its old version's place."""
        held = dict(zip(onto.files.entries, onto.document.index.split(), strict=True)) if onto else {}
        held = {entry: part for entry, part in held.items() if not any(map(entry.is_of, files))}
        check_text("".join([*(part.text for part in held.values()), *(file.text for file in files)]))
        indexer = Indexer(self.model, self.tokenizer, onto.document.index.keys.heads if onto else None)
        must_skim = bool(self.skim) or any(part.is_skimmed for part in held.values())
        stored = [None if must_skim else self._stored(file, indexer) for file in files]
        unread = [file for file, index in zip(files, stored, strict=True) if index is None]
        if must_skim or self._chooses_to_skim(unread, indexer):
            fresh = (indexer.skim(file.text) for file in unread)
        else:
            fresh = (index for index in self._read(unread, indexer))
        index = TextIndex.join([*held.values(), *(index or next(fresh) for index in stored)])
        entries = [*held, *map(Entry.of, files)]
        return Library(Document(self.model, self.tokenizer, index), Files(index.text, entries))

    def _chooses_to_skim(self, unread: Sequence[TextFile], indexer: Indexer) -> bool:
        text = "".join(file.text for file in unread)
        if len(text) <= _LONG_READ:
            return False
        tokens = indexer.estimate_tokens(text)
        if self.skim is None and tokens > SKIM_ABOVE_TOKENS:
            self.reporter.note(
                f"skimming about {tokens:,} tokens: a passage is found only if it shares words with the question; "
                "--no-skim reads them all"
            )
            return True
        seconds, size = indexer.estimate_cost(text, tokens)
        self.reporter.note(
            f"reading about {tokens:,} tokens will take about {spoken_duration(seconds)}, "
            f"and {size / 1e6:,.0f} MB for the index"
        )
        return False

    def _read(self, files: Sequence[TextFile], indexer: Indexer) -> list[TextIndex]:
        indexes = []
        done = 0
        total = sum(len(file.text) for file in files)
        with self.reporter.progress() as progress:
            for file in files:
                # Later files are not yet tokenized, so their size is judged by this one's.
                def report(read: int, tokens: int, before: int = done, size: int = len(file.text)) -> None:
                    progress(before * tokens // size + read, total * tokens // size)

                indexes.append(indexer.read(file.text, report))
                done += len(file.text)
                if self._keeps(file):
                    self._store(indexes[-1], _index_path(file, indexer))
        return indexes

    def _keeps(self, file: TextFile) -> bool:
        """What came through a pipe was never on disk, and may not be meant to be."""
        return self.keep and file.stamp is not None

    def _stored(self, file: TextFile, indexer: Indexer) -> TextIndex | None:
        if not self._keeps(file):
            return None
        with suppress(OSError, ValueError):
            index = load_document(_index_path(file, indexer), self.model, self.tokenizer, indexer.fingerprint).index
            if index.text == file.text and index.keys.heads == indexer.heads:
                return index
            self.reporter.note(f"{file.name} has changed since it was last read")
        return None

    def _store(self, index: TextIndex, path: Path) -> None:
        try:
            path.unlink(missing_ok=True)  # It is ours, even if it is damaged.
            Document(self.model, self.tokenizer, index).save(path)
        except OSError as error:
            self.reporter.note(f"the index cannot be kept: {error}")


def _index_path(file: TextFile, indexer: Indexer) -> Path:
    """By the file's path, so that a new version replaces the old one's index."""
    name = hashlib.sha256(os.fsencode(file.path or "")).hexdigest()[:24]
    return cache_folder() / "documents" / f"{name}-{indexer.fingerprint.key}.safetensors"
