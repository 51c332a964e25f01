"""The files of Word and PowerPoint. What anydoc would leave out is first written into their text."""

from __future__ import annotations

import re
from collections.abc import Iterator

from .allowance import Allowance
from .blocks import text_of
from .extract import Extract, Part, counted
from .package import Element, Package, attribute, relations_of, tag_of

_OFF = ("0", "false", "off")
_SHIFTS = {"superscript": "^", "subscript": "_"}  # Without these, ten cubed would be 103.
# Symbol fonts have these in places of their own.
_SYMBOLS = {
    "Wingdings": {"FB": "✗", "FC": "✓", "FD": "☒", "FE": "☑", "A8": "☐", "6F": "☐", "71": "☐", "78": "☒"},
    "Wingdings 2": {"4F": "✗", "50": "✓", "52": "☑", "53": "☒", "54": "☒", "A3": "☐"},
    "Symbol": {"2D": "−", "6D": "µ", "A3": "≤", "B0": "°", "B1": "±", "B3": "≥", "B4": "×", "B8": "÷", "BB": "≈"},
}
_UNKNOWN_SYMBOL = "\ufffd"
_PRESENTATION = "ppt/presentation.xml"


def read_text(data: bytes, allowance: Allowance) -> Extract:
    package = Package(data, allowance)
    comments = {
        attribute(comment, "id"): " ".join(paragraphs(comment))
        for name in package.names(r"word/comments\d*\.xml")
        for comment in package.parsed(name).iter("{*}comment")
    }
    styles = _shifting_styles(package)
    for name in package.names(r"word/(document\d*|footnotes|endnotes|header\d*|footer\d*)\.xml"):
        _spell_out(package.parsed(name), comments, styles)
    margins = {
        (re.sub(r"word/|\d*\.xml", "", name), "\n".join(paragraphs(package.parsed(name)))): None
        for name in package.names(r"word/(header|footer)\d*\.xml")
    }
    parts: list[Part] = [({}, text_of(package.pack(), "docx"))]
    parts += [({"part": kind}, text) for kind, text in margins]
    parts += [({"part": "comment"}, f"[Comment: {text}]") for text in comments.values()]
    return Extract.of((part for part in parts if part[1]), gaps_in(package))


def read_slides(data: bytes, allowance: Allowance) -> Extract:
    """anydoc does not say where a slide ends, so it is given one at a time."""
    package = Package(data, allowance)
    slides = listed(package, _PRESENTATION, "sldId")
    holder = package.parsed(_PRESENTATION).find("{*}sldIdLst")
    common = ["[Content_Types].xml", relations_of(""), _PRESENTATION, relations_of(_PRESENTATION)]
    parts: list[Part] = []
    for number, (entry, name) in enumerate(slides, 1):
        holder[:] = [entry]
        own = _parts_of_a_slide(package, name)
        for part in (each for each in own if not re.search("Layout|Master|theme", each)):
            _spell_out(package.parsed(part), {}, {})
        texts = [text_of(package.pack([*common, *own, *map(relations_of, own)]), "pptx")]
        for comment in comments_on(package, name, "cm"):
            words = " ".join([*(each.text or "" for each in comment.iter("{*}text")), *paragraphs(comment)])
            texts.append(f"[Comment on slide {number}: {words}]")
        parts += [({"slide": number}, "\n\n".join(filter(None, texts)))] if any(texts) else []
    return Extract.of(parts, gaps_in(package))


def _parts_of_a_slide(package: Package, slide: str) -> list[str]:
    """With its notes, charts and layout, and the master of that. A master leads on to all layouts."""
    own = [slide]
    for name in own:
        related = () if "Master" in name else package.related(name).values()
        own += [each for each in related if re.fullmatch(r"(?!ppt/slides/).*\.xml", each) and each not in own]
    return [name for name in own if name in package]


def gaps_in(package: Package) -> list[str]:
    embedded = package.names(r".*/embeddings/(?!Microsoft_Excel_(Work)?sheet).*")  # A chart's own numbers are read.
    return counted(package.pictures, "picture") + counted(len(embedded), "embedded file")


def _shifting_styles(package: Package) -> dict[str | None, str]:
    styles = (style for name in package.names(r"word/styles\.xml") for style in package.parsed(name).iter("{*}style"))
    return {attribute(style, "styleId"): _shift_of(style, {}) for style in styles}


def _spell_out(root: Element, comments: dict[str | None, str], styles: dict[str | None, str]) -> None:
    """It takes from `comments` those that it places."""
    for run in list(root.iter("{*}r")):
        for at, text in reversed(list(_unwritten(run, comments))):
            run.insert(at, written := run.makeelement(f"{run.tag[:-1]}t"))
            written.text = text
            written.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
        text = run.find("{*}t")
        if text is not None and text.text and (mark := _mark_before(run, styles)):
            text.text = mark + text.text


def _mark_before(run: Element, styles: dict[str | None, str]) -> str:
    earlier = next(run.itersiblings("{*}r", preceding=True), None)
    shift = _shift_of(run, styles)
    return shift if shift and (earlier is None or _shift_of(earlier, styles) != shift) else ""


def _shift_of(run: Element, styles: dict[str | None, str]) -> str:
    properties = run.find("{*}rPr")
    if properties is None:
        return ""
    if baseline := properties.get("baseline", "").rstrip("%0"):
        return "_" if baseline.startswith("-") else "^"
    named = {tag_of(each): attribute(each, "val") for each in properties}
    return (
        _SHIFTS.get(named["vertAlign"] or "", "") if "vertAlign" in named else styles.get(named.get("rStyle", ""), "")
    )


def _unwritten(run: Element, comments: dict[str | None, str]) -> Iterator[tuple[int, str]]:
    """What a run shows besides its text, each with its place among the run's children."""
    for at, child in enumerate(run):
        kind = tag_of(child)
        if kind == "commentReference" and (text := comments.pop(attribute(child, "id"), "")):
            yield at, f" [Comment: {text}]"
        elif kind == "sym":
            known = _SYMBOLS.get(attribute(child, "font") or "", {})
            yield at, known.get((attribute(child, "char") or "")[-2:].upper(), _UNKNOWN_SYMBOL)
        elif kind == "fldChar":
            yield from ((at, _tick(box)) for box in child.iter("{*}checkBox"))


def _tick(box: Element) -> str:
    states = [*box.iter("{*}checked"), *box.iter("{*}default")]
    return "☒" if states and attribute(states[0], "val") not in _OFF else "☐"


def listed(package: Package, index: str, tag: str) -> list[tuple[Element, str]]:
    """The slides or sheets in their order, each with its part."""
    parts = package.related(index)
    entries = package.parsed(index).findall(f"*/{{*}}{tag}")
    return [(entry, parts[key]) for entry in entries for name, key in entry.items() if name.endswith("}id")]


def comments_on(package: Package, name: str, tag: str) -> Iterator[Element]:
    for part in package.related(name).values():
        if "comment" in part.lower() and part in package and part.endswith(".xml"):
            yield from package.parsed(part).iter(f"{{*}}{tag}")


def paragraphs(element: Element) -> Iterator[str]:
    """Of a part that anydoc leaves out. A field's code is no text."""
    for paragraph in element.iter("{*}p"):
        pieces = paragraph.iter("{*}t", "{*}tab", "{*}br", "{*}noBreakHyphen")
        own = (each for each in pieces if next(each.iterancestors("{*}p")) is paragraph)
        if text := "".join("-" if tag_of(each) == "noBreakHyphen" else each.text or " " for each in own).strip():
            yield text
