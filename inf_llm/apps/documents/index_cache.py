"""The folder in which the indexes of users' files are kept. Each holds its file's text."""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ...storage.files import Kept, cache_folder, kept_in

_DEFAULT_MB = 2048


def source_of(index: Kept) -> str | None:
    """The file that it is of. An index that an earlier release kept may not say."""
    with suppress(OSError, SafetensorError, ValueError, LookupError, TypeError), safe_open(index.path, "np") as file:
        return str(json.loads(file.metadata()["fields"])["source"])
    return None


def index_folder() -> Path:
    return cache_folder() / "documents"


def path_for(source: Path, model_key: str) -> Path:
    """By the file's path, so that a new version replaces the old one's index."""
    return index_folder() / f"{hashlib.sha256(os.fsencode(source)).hexdigest()[:24]}-{model_key}.safetensors"


def limit() -> int:
    given = os.environ.get("INF_LLM_CACHE_MB") or str(_DEFAULT_MB)
    if not given.isdecimal():
        raise ValueError(f"INF_LLM_CACHE_MB must be a whole number, not {given!r}")
    return int(given) * 2**20


def kept() -> list[Kept]:
    return kept_in(index_folder(), "*.safetensors")


def trim(room: int) -> list[Kept]:
    """Removes those that were used longest ago, or cannot fit, and returns them."""
    removed = []
    for each in kept():
        if each.size <= room and room:
            room -= each.size
        else:
            each.path.unlink(missing_ok=True)
            removed.append(each)
    return removed
