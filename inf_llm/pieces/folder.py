"""Pieces in a folder, a file each. Several processes can share it, since a file appears whole or not at all."""

from __future__ import annotations

import json
import logging
import math
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ..storage import piece_files
from ..storage.files import replacing
from ..storage.formats import PIECE
from .shelf import Planes

logger = logging.getLogger("inf_llm")

_HEADER_BYTES = 256  # At most, for each tensor in a file.


class FolderShelf:
    """A Shelf. Its clock is the file system's."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder = folder
        self.limit = limit
        self._has_warned = False
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)  # Keys and values give away their text.
            self._now()
        except OSError as error:
            raise ValueError(f"pieces cannot be kept in {folder}: {error.strerror}") from error

    @property
    def nbytes(self) -> int:
        return sum(file.size for file in piece_files.kept(self.folder))

    def touch(self, keys: Iterable[str]) -> float:
        now = -math.inf
        with suppress(OSError):
            now = self._now()
        for key in keys:
            with suppress(OSError):
                os.utime(piece_files.path_for(self.folder, key))
        return now

    def get(self, key: str) -> Planes | None:
        """None for a damaged file too. The tensors map the file, which we never change in place."""
        try:
            with safe_open(piece_files.path_for(self.folder, key), "pt") as file:
                header = file.metadata()
                planes = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError, RuntimeError):
            return None
        return planes if header == _header(key, planes) else None

    def put(self, key: str, planes: Planes, since: float) -> None:
        """A full disk costs only the reuse."""
        tensors = {name: plane.cpu().contiguous() for name, plane in planes.items()}
        size = sum(tensor.nbytes + _HEADER_BYTES for tensor in tensors.values())
        try:
            if size <= self.limit and piece_files.make_room(self.folder, self.limit - size, since):
                with replacing(piece_files.path_for(self.folder, key), is_durable=False) as temporary:
                    save_file(tensors, temporary, _header(key, tensors))
        except (OSError, SafetensorError) as error:
            if not self._has_warned:
                logger.warning("a piece cannot be written to %s, and will be read again: %s", self.folder, error)
            self._has_warned = True

    def clear(self) -> None:
        piece_files.make_room(self.folder, 0, math.inf)

    def _now(self) -> float:
        with tempfile.TemporaryFile(dir=self.folder) as file:
            return os.fstat(file.fileno()).st_mtime


def _header(key: str, planes: Planes) -> dict[str, str]:
    """The checksum covers the key, so a file under another's name is damaged too."""
    checksum = xxhash.xxh3_128(key.encode())
    for name, plane in sorted(planes.items()):
        checksum.update(json.dumps([name, plane.shape, str(plane.dtype)]).encode())
        checksum.update(plane.flatten().view(torch.uint8).numpy().data)
    return {"format": PIECE.name, "version": str(PIECE.version), "xxh3": checksum.hexdigest()}
