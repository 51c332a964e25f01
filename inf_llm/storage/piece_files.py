"""The files in a folder of pieces. Other processes may add and remove some at any time."""

from __future__ import annotations

from pathlib import Path

from .files import Kept, clear_leftovers, kept_in

DEFAULT_MB = 32768
_PATTERN = "[0-9a-f]" * 64 + ".piece"  # Whatever else the user has in the folder is left alone.


def path_for(folder: Path, key: str) -> Path:
    return folder / f"{key}.piece"


def kept(folder: Path) -> list[Kept]:
    """The one that was used last comes first."""
    return kept_in(folder, _PATTERN)


def make_room(folder: Path, room: int, used_before: float) -> bool:
    """Whether the pieces take at most `room` bytes, after removing some that were last used before that time."""
    clear_leftovers(folder, r"[0-9a-f]{64}\.piece")
    files = kept(folder)
    size = sum(file.size for file in files)
    while size > room and files and files[-1].used < used_before:
        oldest = files.pop()
        oldest.path.unlink(missing_ok=True)
        size -= oldest.size
    return size <= room
