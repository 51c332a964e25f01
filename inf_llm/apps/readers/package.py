"""A zip of XML parts, as office files are."""

from __future__ import annotations

import posixpath
import re
import zipfile
from collections.abc import Iterator
from io import BytesIO
from typing import Any

from ...system.extras import require

Element = Any  # lxml's.

_MAX_UNPACKED_BYTES = 2**29
_PICTURE = re.compile(r"(?!docProps|Thumbnails).*\.(?:png|jpe?g|gif|bmp|tiff?|[ew]mf|svg|webp)", re.IGNORECASE)


class Package:
    """Changes to the parts that have been parsed go into what it `packs`."""

    def __init__(self, data: bytes) -> None:
        if data.startswith(b"\xd0\xcf\x11\xe0"):
            raise ValueError("it is protected by a password, or is of an older format than its name says")
        self._archive = zipfile.ZipFile(BytesIO(data))
        if sum(member.file_size for member in self._archive.infolist()) > _MAX_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to more than the limit of {_MAX_UNPACKED_BYTES:,} bytes")
        self._etree = require("lxml.etree", "documents")
        self._parsed: dict[str, Element] = {}
        self.replaced: dict[str, bytes] = {}

    @property
    def pictures(self) -> int:
        return len(self.names(_PICTURE.pattern))

    def names(self, pattern: str) -> list[str]:
        return sorted(name for name in self._archive.namelist() if re.fullmatch(pattern, name, re.IGNORECASE))

    def read(self, name: str) -> bytes:
        return self._archive.read(name)

    def parsed(self, name: str) -> Element:
        if name not in self._parsed:
            self._parsed[name] = self._etree.fromstring(self.read(name), self._etree.XMLParser(resolve_entities=False))
        return self._parsed[name]

    def related(self, name: str) -> dict[str, str]:
        """The parts that one refers to, by their ids."""
        folder, file = posixpath.split(name)
        lists = self.names(re.escape(f"{folder}/_rels/{file}.rels"))
        targets = {
            each.get("Id"): each.get("Target") for own in lists for each in self.parsed(own).iter("{*}Relationship")
        }
        return {key: posixpath.normpath(posixpath.join("/", folder, target))[1:] for key, target in targets.items()}

    def pack(self) -> bytes:
        with zipfile.ZipFile(data := BytesIO(), "w") as archive:
            for name in dict.fromkeys(self._archive.namelist()):
                changed = (
                    self._etree.tostring(self._parsed.pop(name)) if name in self._parsed else self.replaced.get(name)
                )
                archive.writestr(name, changed or self.read(name))
        return data.getvalue()


def attribute(element: Element, name: str) -> str | None:
    """In any namespace."""
    return next((value for key, value in reversed(element.items()) if key.rpartition("}")[2] == name), None)


def nested(parent: Element, *tags: str, text: str, at: int | None = None) -> Element:
    """Adds elements, each within the one before, and `text` in the last. A tag with no namespace gets its parent's."""
    elements = [parent]
    for tag in tags:
        holder = elements[-1]
        elements.append(holder.makeelement(tag if "}" in tag else holder.tag.partition("}")[0] + "}" + tag))
        holder.insert(len(holder) if at is None or holder is not parent else at, elements[-1])
    elements[-1].text = text
    elements[-1].set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
    return elements[1]


def paragraphs(element: Element) -> Iterator[str]:
    """Of a part that the converter leaves out. A field's code is no text."""
    for paragraph in element.iter("{*}p"):
        own = (each for each in paragraph.iter("{*}t", "{*}tab") if next(each.iterancestors("{*}p")) is paragraph)
        if text := "".join(each.text or " " for each in own).strip() or "".join(_open_text(paragraph)).strip():
            yield text


def _open_text(paragraph: Element) -> Iterator[str]:
    return paragraph.itertext() if "opendocument" in paragraph.tag else iter(())
