"""Signs in a question's wording that bear on the search and the verdict. They know only English."""

from __future__ import annotations

import regex

_ORDER = regex.compile(
    r"\b(?:first|last|latest|newest|oldest|earliest|recent(?:ly)?|finally|begin(?:ning)?|opening|ending|end\W*$)\b",
    regex.IGNORECASE,
)
_LEANING = regex.compile(
    r"^\W*(?:and|but|so|then|why|how come|(?:what|how) about)\b"
    r"|\b(?:it|its|they|them|their|he|him|his|she|her|that|those|this|these|there|else|more|same|other)\b",
    regex.IGNORECASE,
)
# A capital amid a sentence, or one within a word.
_NAME = regex.compile(r"(?<=[\p{Ll}\p{N},]\s+[\"'“‘(]?)\p{Lu}\w+|\b\w+\p{Lu}\w*")


def is_about_order(question: str) -> bool:
    return bool(_ORDER.search(question))


def leans_on_the_last_turn(question: str) -> bool:
    return bool(_LEANING.search(question))


def names_in(question: str) -> list[str]:
    return list(_NAME.findall(question))
