"""The classes, functions and constants of a file of code. Its layout tells where each ends, in any language."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

import regex

_WITHOUT_BRACES = frozenset(".py .pyi .pyx .rb .lua .ex .exs .jl .nim .cr".split())
_WITH_BRACES = frozenset(
    """.c .h .cc .cpp .cxx .hpp .hh .cu .cuh .m .mm .java .kt .kts .scala .groovy .cs .go .rs .swift .dart .zig .js
    .jsx .mjs .cjs .ts .tsx .vue .php .pl .pm .r .sh .bash .zsh .ps1 .proto .sol""".split()
)

_MODIFIERS = """public private protected internal static final abstract sealed open override export default declare
    async pub unsafe extern inline const local data case partial typedef suspend"""
_KINDS = """class def defp defmodule fn func function fun sub struct enum interface trait impl module namespace object
    protocol record type union message contract"""
_STATEMENTS = "if else for foreach while switch catch return new using lock with do match when function synchronized"


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


_MODIFIED = rf"(?:{_any_of(_MODIFIERS)}(?:\(\w+\))? +)*"
_BY_A_KEYWORD = (
    rf"{_MODIFIED}{_any_of(_KINDS)}\*?(?:<[^>\n]*>)? +(?:\([^)\n]*\) *)?(?:\w+(?:<[^>\n]*>)? for )?(?:\w+[.:]+)*"
    r"(?P<name>[\w$]+)[?!]?(?= *(?:[({<:\[=]|\r?$|(?:extends|implements|struct|interface|do)\b))"
)
_BY_ASSIGNMENT = rf"{_MODIFIED}(?:let |var |val )?(?P<name>[\w$]+)(?: *:[^=\n]+)? *(?:=(?!=)|<-)"
_A_FUNCTION_FOLLOWS = r"(?= *(?:async +)?(?:function\b|\([^()\n]*\)[^=\n]*=>))"
_BY_A_BODY = (
    rf"(?!{_any_of(_STATEMENTS)}\b)(?:[\w<>\[\],.:?@]++[ *&]++){{0,8}}(?:\w+::)*~?(?P<name>[\w$]+) *"
    r"(?=\([^;{}]{0,600}\)[^;{}()=]{0,100}\{)"
)
_HEADS = [rf"[ \t]*+{_BY_A_KEYWORD}", rf"[ \t]*+{_BY_ASSIGNMENT}{_A_FUNCTION_FOLLOWS}", _BY_ASSIGNMENT]
_HEAD = regex.compile("|".join(_HEADS), regex.MULTILINE)
_HEAD_WITH_BRACES = regex.compile("|".join([*_HEADS, rf"[ \t]*+{_BY_A_BODY}", r"#define +(?P<name>\w+)"]), regex.M)
_LINE = regex.compile(r"^([ \t]*+)(\S[^\r\n]*)", regex.MULTILINE)
_GOES_ON = regex.compile(r"[)\]{]|(?:public|private|protected|where)\b:?\s*$|(?:rescue|ensure)\b|#\s*(?:if|el|endif)")
_CLOSES = regex.compile(r"\}|end\b")
_LEADS_IN = regex.compile(r"@|//|/?\*|#(?!define|include)|--|template\b")  # Decorators and comments.
_COMMENT = regex.compile(r"^[ \t]*(?://+!?|/?\*+/?|#+:?|--+)(.*?)(?:\*/)?\s*$", regex.MULTILINE)
_DOCSTRING = regex.compile(r"""(?:(?!:[ \t]*\r?\n).)*+:\s*[rRuU]?("{3}|'{3})(.*?)(?:\n\s*\n|\1|$)""", regex.DOTALL)
_PART_OF_A_NAME = regex.compile(r"\p{Lu}+(?!\p{Ll})|\p{L}\p{Ll}*|\p{N}+")
_SUMMARY_CHARS = 200


@dataclass(eq=False)
class Definition:
    """Characters `start` to `stop` of its file. Its comments and decorators end at its `first_line`."""

    name: str
    indent: int
    start: int
    first_line: int
    stop: int
    parent: Definition | None

    @property
    def path(self) -> str:
        """As in `Server.start`."""
        return f"{self.parent.path}.{self.name}" if self.parent else self.name


def is_code(name: str) -> bool:
    suffix = PurePath(name).suffix.lower()
    return suffix in _WITH_BRACES or suffix in _WITHOUT_BRACES


def outline_of(name: str, text: str) -> list[Definition]:
    """In the order of their starts; none unless the file's `name` is one of code."""
    if not is_code(name):
        return []
    head = _HEAD_WITH_BRACES if PurePath(name).suffix.lower() in _WITH_BRACES else _HEAD
    definitions: list[Definition] = []
    inner: Definition | None = None
    lead_in: int | None = None
    for line in _LINE.finditer(text):
        if _LEADS_IN.match(line[2]) and not _GOES_ON.match(line[2]):
            lead_in = line.start() if lead_in is None else lead_in
            continue
        inner = _still_open(inner, line)
        if found := head.match(text, line.start()):
            start = line.start() if lead_in is None else lead_in
            inner = Definition(found["name"], len(line[1]), start, line.start(), 0, inner)
            definitions.append(inner)
        _extend(inner, line.end())
        lead_in = None
    return definitions


def _still_open(inner: Definition | None, line: regex.Match[str]) -> Definition | None:
    """A definition ends before a line that is indented no deeper than its first, or with one that closes it."""
    indent = len(line[1])
    while inner and indent <= inner.indent:
        if _GOES_ON.match(line[2]) and (indent == inner.indent or line[2].startswith("#")):
            break
        if indent == inner.indent and _CLOSES.match(line[2]):
            inner.stop = line.end()
        inner = inner.parent
    return inner


def _extend(definition: Definition | None, stop: int) -> None:
    while definition:
        definition.stop = stop
        definition = definition.parent


def summary_of(definition: Definition, text: str) -> str:
    """Its path in plain words, and how its docstring or else the comment above it begins."""
    name = " ".join(_PART_OF_A_NAME.findall(definition.path)).lower()
    docstring = _DOCSTRING.match(text, definition.first_line, definition.stop)
    said = docstring[2] if docstring else " ".join(_COMMENT.findall(text, definition.start, definition.first_line))
    return ": ".join(filter(None, [name, " ".join(said.split())]))[:_SUMMARY_CHARS]


def innermost(definitions: Sequence[Definition], part: range) -> Definition | None:
    """The one that holds all of these characters."""
    number = bisect_right(definitions, part.start, key=lambda definition: definition.start)
    definition = definitions[number - 1] if number else None
    while definition and definition.stop < part.stop:
        definition = definition.parent
    return definition
