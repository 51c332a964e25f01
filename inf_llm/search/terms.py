"""What counts as the same word, in any script."""

from __future__ import annotations

import functools
import json
import unicodedata
from collections.abc import Iterator
from itertools import chain

import regex
import Stemmer

# In these scripts no space parts a word from the next, or from its particles.
_UNSPACED = "".join(rf"\p{{{script}}}" for script in "Han Hiragana Katakana Hangul Thai Lao Khmer Myanmar".split())
_IN_A_WORD = rf"[[\p{{L}}\p{{M}}\p{{N}}_]--[{_UNSPACED}]]"
_RUN = regex.compile(rf"([{_UNSPACED}]+)|{_IN_A_WORD}+", regex.VERSION1)
_BROKEN = r"(?<=\p{L})[-\xad]\r?\n[ \t]*(?=\p{Ll})"  # Hyphenated at a line's end.
_BREAK = regex.compile(_BROKEN)
_LONGEST_BREAK = 32  # Characters, with the next line's indentation.
_BROKEN_WORD = regex.compile(rf"\b(\p{{L}}++){_BROKEN}(\p{{L}}+)")
_ESCAPES = regex.compile(r"(?:\\u[0-9a-fA-F]{4})+")  # As JSON writes all but ASCII.
_JOINS = rf"(?:{_IN_A_WORD}|\p{{Cf}}|\\(?=u)|{_BROKEN})"
_REST_OF_WORD = regex.compile(rf"(?<={_JOINS}){_JOINS}{{1,200}}", regex.VERSION1)
# People leave these marks out, or cannot see them. In other scripts, marks tell words apart.
_IGNORED = regex.compile(
    r"(?<=[\p{Latin}\p{Greek}\p{Arabic}\p{Hebrew}]\p{Mn}*)\p{Mn}|[\p{Cf}\u0640]|(?<=\p{Cyrillic})\u0301"
)
_SAME_LETTERS = str.maketrans("ıøØłŁđĐیىکё", "ioOlLdDييكе")
_SEAM_IN_NAME = regex.compile(r"_+|(?<=\p{Ll})(?=\p{Lu})|(?<=\p{Lu})(?=\p{Lu}\p{Ll}{2})", regex.VERSION1)

# The language is not known, so a word's script chooses its stemmers. Between them, the English and the German one
# also take the commonest endings off the words of other languages in Latin script.
_STEMMERS = {
    "LATIN": ("english", "german"),
    "CYRILLIC": ("russian",),
    "GREEK": ("greek",),
    "ARABIC": ("arabic",),
    "DEVANAGARI": ("hindi",),
}


def terms_of(text: str) -> Iterator[int]:
    """Hashes, which hold for this process only."""
    if "\\u" in text:
        text = _ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), text)
    if "-\n" in text or "-\r\n" in text or "\xad" in text:  # The hyphen may be the word's own, so both ways count.
        text = _BROKEN_WORD.sub(r"\1\2 \1 \2", text)
    return chain.from_iterable(map(_hashes, text.split()))


def end_of_word(text: str, at: int) -> int:
    """`at`, or if that is inside a word, the place after the word."""
    breaks = _BREAK.finditer(text, max(at - _LONGEST_BREAK, 0), at + _LONGEST_BREAK)
    at = next((found.start() for found in breaks if found.start() < at < found.end()), at)
    rest = _REST_OF_WORD.match(text, at)
    return rest.end() if rest else at


@functools.lru_cache(2**14)  # More would take megabytes that no limit counts.
def _hashes(chunk: str) -> tuple[int, ...]:
    return tuple(map(hash, _terms(chunk if chunk.isascii() else _plain(chunk))))


def _plain(chunk: str) -> str:
    return unicodedata.normalize("NFC", _IGNORED.sub("", unicodedata.normalize("NFKD", chunk))).translate(_SAME_LETTERS)


def _terms(chunk: str) -> Iterator[str]:
    for run in _RUN.finditer(chunk):
        word = run[0]
        if run[1]:  # With no spaces to go by, each character is a term, and each pair.
            yield from word
            yield from (word[i : i + 2] for i in range(len(word) - 1))
            continue
        parts = [part.casefold() for part in _SEAM_IN_NAME.split(word) if part]
        yield from map(_stem, parts)
        if len(parts) > 1:  # A name in code matches by its parts, and better as a whole.
            yield "".join(parts)


@functools.lru_cache(2**14)
def _stem(word: str) -> str:
    if regex.search(r"\p{N}", word):
        return word
    script = unicodedata.name(word[0], "").partition(" ")[0]
    for language in _STEMMERS.get(script, ()):
        word = Stemmer.Stemmer(language, 0).stemWord(word)  # A stemmer cannot be shared between threads.
    return word
