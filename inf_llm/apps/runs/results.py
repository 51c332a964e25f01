"""A line of results for each record of a run, which may be killed, resumed and shared between processes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from ...storage.files import locked, write_text
from ...storage.json_files import Journal, Json, json_line
from .shard import Shard


class Results(ABC):
    """They end up in order in the file at `path`. Until then, some lie in files that each process keeps apart."""

    def __init__(self, path: Path, shard: Shard, lock: Path) -> None:
        self.path = path
        self._shard = shard
        self._lock = lock

    def lines(self) -> dict[int, Json]:
        """By record. One that was tried again counts once."""
        # These are read first, since a merge in another process writes the main file before it removes them.
        apart = [entry for path in self._shard_files() for entry in self._entries(path)]
        found: dict[int, Json] = {}
        for index, line in [*self._entries(self.path), *apart]:
            if index not in found or self.has_failed(found[index]):
                found[index] = line
        return dict(sorted(found.items()))

    def pending(self, total: int) -> list[int]:
        """The records of this shard that have no result, or a failure."""
        done = self.lines()
        return [index for index in self._shard.records(total) if index not in done or self.has_failed(done[index])]

    def repair(self) -> None:
        """Before the first `add`: a process that was killed may have left half a line."""
        if self._shard.count == 1:
            Journal(self.path).repair()
        if self._own_file().exists():
            Journal(self._own_file()).repair()

    def merge(self, total: int) -> bool:
        """If every record has a result, put them in order in the main file. Returns whether so."""
        with locked(self._lock, wait=True):
            lines = self.lines()
            if len(lines) < total:
                return False
            if list(self._entries(self.path)) != list(lines.items()):
                write_text(self.path, "".join(map(json_line, lines.values())))
            for path in self._shard_files():
                path.unlink()
        return True

    @abstractmethod
    def add(self, index: int, line: Json) -> None: ...

    @staticmethod
    @abstractmethod
    def has_failed(line: Json) -> bool: ...

    @abstractmethod
    def _entries(self, path: Path) -> Iterator[tuple[int, Json]]:
        """The lines of the main file or of a shard's, each with its record's number."""

    @abstractmethod
    def _own_file(self) -> Path: ...

    @abstractmethod
    def _shard_files(self) -> list[Path]: ...
