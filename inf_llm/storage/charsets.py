"""From bytes to text, however a file was saved."""

from __future__ import annotations

import logging

import chardet

logger = logging.getLogger("inf_llm")

_WITHOUT_TERMINAL_CODES = bytes.maketrans(b"\a\b\x1b", b"   ")  # chardet would call a coloured log binary.


class NotTextError(ValueError):
    pass


def encoding_of(data: bytes) -> str | None:
    """None for what is not text."""
    shown = data.translate(_WITHOUT_TERMINAL_CODES)
    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(shown, encoding_era=era, max_bytes=len(data) + 1, prefer_superset=True, compat_names=False)
    return found["encoding"]


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    """A guess that is not Unicode is announced."""
    if (chosen := encoding or encoding_of(data)) is None:
        raise NotTextError(f"{name} is not a text file")
    if not (encoding or chosen.startswith("utf") or data.isascii()):
        logger.warning("%s is not UTF-8; reading it as %s", name, chosen)
    try:
        return data.decode(chosen).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name}, line {line}: not valid {error.encoding}; save the file as UTF-8") from error
    except LookupError as error:
        raise ValueError(f"unknown encoding {encoding!r}") from error
