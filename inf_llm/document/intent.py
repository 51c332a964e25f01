"""What a question's wording says of the text that it needs. A small model cannot be trusted to tell, so patterns do.

They know English, and the word for a summary in some other languages.
"""

from __future__ import annotations

import regex

_A_SUMMARY = r"""
    \bsummari[sz]e | \b(?:an?|the|brief|short) \s (?:summary|overview|synopsis|outline|digest|recap|gist) \b
    | ^\W* (?:summary|overview|outline|recap|tl;?dr) \b | \bsum \s (?:\w+\s){0,3} up \b
    | \b(?:main|key) \s (?:points|ideas|themes|topics|findings|takeaways) \b
    | \bwhat (?:\s is|\s are|'s) \s (?:this|these|it|the) (?:\s\S+){0,2} \s about \W*$
    | \bzusammenfass | \bfasse\b.*\bzusammen\b | \brésum(?:ez?|er)\b(?!\W*$) | \bresum(?:en|ir|a)\b | \briassu
    | \bперескаж | \bкратко \s (?:изложи|о \s чём) | 总结 | 總結 | 概括 | 要約 | 요약
"""
_A_LIST = r"""
    (?:^|[.,:;]\s|\b(?:please|you|and)\s) (?:list|enumerate|count|tally) \s (?!(?:is|of|comprehensions?)\b)
    | \b(?:a|complete|full) \s list \s of \b
    | \b(?:name|give|show|find|extract|collect|quote|tell) \s (?:me\s)? (?:all|every|each) \b
    | \b(?:what|which|who) \s (?:are|were) \s all \b
"""
_A_COUNT = r"""
    \bhow \s many \b .* \b(?:are \s there|in \s total|altogether|mention(?:ed|s)?|appears?|occurs?|listed|defined?)\b
    | \bhow \s often \b .* \b(?:mentioned|appears?|occurs?)\b | \bhow \s many \s times \s (?:is|are|was|were) \b
"""
_ALL_OF_IT = regex.compile("|".join((_A_SUMMARY, _A_LIST, _A_COUNT)), regex.IGNORECASE | regex.VERBOSE)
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


def needs_all_of_the_text(question: str) -> bool:
    """As a summary, a list or a count does."""
    return bool(_ALL_OF_IT.search(question))


def is_about_order(question: str) -> bool:
    return bool(_ORDER.search(question))


def leans_on_the_last_turn(question: str) -> bool:
    return bool(_LEANING.search(question))


def names_in(question: str) -> list[str]:
    return list(_NAME.findall(question))
