"""The store of pieces, and one reading's use of it."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..storage.files import StrPath
from ..storage.piece_files import DEFAULT_MB
from ..system.machine import free_host_memory, total_host_memory
from .folder import FolderShelf
from .memory import MemoryShelf
from .room import Room
from .shelf import Shelf

_DEFAULT_SHARE = 4  # One part in this many of the machine's memory, as for a row's own keys and values.
_SPARE_SHARE = 16  # One part in this many of it stays free, for activations.


class PieceStore:
    """Keeps the keys and values of each piece of text that has been read, so that none is read twice.

    It keeps them in memory or, given a `folder`, in files that later processes find too. Beyond `max_mb`, the piece
    that was used longest ago is dropped. Any number of models and threads may share one store.
    """

    def __init__(self, folder: StrPath | None = None, max_mb: float | None = None) -> None:
        is_number = isinstance(max_mb, int | float) and not isinstance(max_mb, bool)
        if max_mb is not None and not (is_number and 0 <= max_mb < math.inf):
            raise ValueError(f"max_mb must be a number of megabytes, not {max_mb!r}")
        default = total_host_memory() // _DEFAULT_SHARE if folder is None else DEFAULT_MB * 2**20
        limit = default if max_mb is None else int(max_mb * 2**20)
        self.tokens_read = 0
        self.tokens_reused = 0
        self.folder = None if folder is None else Path(folder).expanduser().absolute()
        self.room = Room(0 if self.folder else limit)
        self.shelf: Shelf = FolderShelf(self.folder, limit) if self.folder else MemoryShelf(self.room)

    @property
    def nbytes(self) -> int:
        return self.shelf.nbytes

    def clear(self) -> None:
        self.shelf.clear()

    def leave_free(self, nbytes: int, since: float) -> bool:
        """Whether the host has so much for a row, once the pieces in memory that are older than `since` have gone."""
        if self.folder:
            return True
        missing = nbytes + total_host_memory() // _SPARE_SHARE - free_host_memory()
        return missing <= 0 or self.room.shrink_to(self.room.nbytes - missing, since)


@dataclass(frozen=True)
class Reuse:
    """A store, as one model uses it. Only callers of one `realm` find each other's pieces.

    `model` gives a digest of all that decides the model's keys and values.
    """

    store: PieceStore
    model: Callable[[], bytes]
    realm: bytes = b""

    def key(self, behaviour: bytes, piece: bytes) -> str:
        """For a piece's digest. `behaviour` is a sample of what the model computes now."""
        parts = (self.model(), self.realm, behaviour, piece)
        return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()
