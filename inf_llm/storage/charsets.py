"""From bytes to text, however a file was saved."""

from __future__ import annotations

import codecs
import logging
import re

logger = logging.getLogger("inf_llm")

_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LEGACY = ["gb18030", "big5", "cp932", "euc_jp", "euc_kr", "cp1251", "koi8_r", "cp1253", "cp1255", "cp1256", "cp1252"]
_HIGH_BYTE_PATTERNS = (
    rb"[\x80-\xff]+",
    rb"(?<![\x80-\xff])(?:[\x80-\xff]|(?<=[A-Za-z])[\x80-\xff]{2}|[\x80-\xff]{2}(?=[A-Za-z]))(?![\x80-\xff])",
    rb"(?:[\x80-\xff][\x40-\x7e]){4,}",  # Two-byte characters whose second byte looks like ASCII.
)


class NotTextError(ValueError):
    pass


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    """Text in any ordinary encoding. A guess is announced."""
    try:
        return data.decode(encoding or _detect_encoding(data, name)).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name}, line {line}: not valid {error.encoding}; save the file as UTF-8") from error
    except LookupError as error:
        raise ValueError(f"unknown encoding {encoding!r}") from error


def has_byte_order_mark(data: bytes) -> bool:
    return any(data.startswith(mark) for mark, _ in _MARKS)


def _detect_encoding(data: bytes, name: str) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    lenient = data.decode("utf-8", "ignore")
    invalid = len(data) - len(lenient.encode())
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if even + odd > (0 if invalid else 1 + len(data) // 100):  # More than a stray NUL in valid UTF-8.
        # UTF-16 without a mark has many zeros, on one side.
        if len(data) % 2 or min(even, odd) * 4 > max(even, odd) or max(even, odd) < max(len(data) // 100, 2):
            raise NotTextError(f"{name} is not a text file")
        return "utf-16-le" if odd > even else "utf-16-be"
    # Mostly valid multi-byte characters mean damaged UTF-8, which a guess would turn into nonsense.
    if invalid == 0 or len(lenient.encode()) - len(lenient) > 4 * invalid:
        return "utf-8"
    guess = _guess_legacy_encoding(data)
    logger.warning("%s is not UTF-8; reading it as %s", name, guess)
    return guess


def _guess_legacy_encoding(data: bytes) -> str:
    sample = b"\n".join(line for line in data.split(b"\n") if not line.isascii())[: 2**22]
    high, in_words, alternating = (sum(map(len, re.findall(pattern, sample))) for pattern in _HIGH_BYTE_PATTERNS)
    if in_words >= 0.7 * high and alternating <= 0.3 * high:
        return "cp1252"  # Accents and curly quotes stand alone or in pairs, among ASCII letters.
    if high < 64:  # Too little for statistics.
        return "gb18030" if "\ufffd" not in data.decode("gb18030", "replace") else "cp1252"
    from charset_normalizer import from_bytes

    best = from_bytes(sample.rpartition(b"\n")[0] or sample, cp_isolation=_LEGACY).best()
    return best.encoding if best else "utf-8"
