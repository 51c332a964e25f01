"""A zip of XML parts, as office files are."""

from __future__ import annotations

import posixpath
import re
import zipfile
from collections.abc import Iterable, Iterator
from io import BytesIO
from typing import Any

from ...system.extras import require
from .allowance import Allowance

Element = Any  # lxml's.

OLE_START = b"\xd0\xcf\x11\xe0"  # Of the older formats, and of any that is protected by a password.
MAX_NODES = 2**21  # Elements and attributes that are held at once. A thousand pages have about half as many.
_PICTURE = re.compile(r"(?!docProps|Thumbnails).*\.(?:png|jpe?g|gif|bmp|tiff?|[ew]mf|svg|webp)", re.IGNORECASE)
_OTHER_MEDIA = re.compile(r".*\.(?:mp[34]|m4[av]|mov|avi|wm[av]|wav|bin|[ot]tf|odttf|fntdata|woff2?)", re.IGNORECASE)
_END_OF_A_ROW = re.compile(rb"</(?:\w+:)?(?:row|si|table-row)>")


class Package:
    """Changes to the parts that have been parsed go into what it `packs`.

    The parts that match `in_rows` will be read a row at a time, so any number of rows may stand in them.
    """

    def __init__(self, data: bytes, allowance: Allowance, in_rows: str = "") -> None:
        if data.startswith(OLE_START):
            raise ValueError("it is protected by a password, or is of an older format than its name says")
        self._archive = zipfile.ZipFile(BytesIO(data))
        self._allowance = allowance
        self._etree = require("lxml.etree", "documents")
        self._parsed: dict[str, Element] = {}
        self._names = dict.fromkeys(self._archive.namelist())
        self.replaced: dict[str, bytes] = {}
        allowance.unpack(sum(member.file_size for member in self._archive.infolist()))
        self._require_few_nodes(in_rows)

    def _require_few_nodes(self, in_rows: str) -> None:
        """A node takes a few bytes in the file, and hundreds in memory."""
        nodes = 0
        for name in self.texts():
            with self._archive.open(name) as part:
                while chunk := part.read(2**20):
                    if not (re.fullmatch(in_rows, name) and _END_OF_A_ROW.search(chunk)):
                        nodes += chunk.count(b"<") - chunk.count(b"</") + chunk.count(b'="') + chunk.count(b"='")
                    if nodes > MAX_NODES:
                        raise ValueError(f"it has more than the limit of {MAX_NODES:,} elements and attributes")

    @property
    def pictures(self) -> int:
        return len(self.names(_PICTURE.pattern))

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def texts(self) -> list[str]:
        """All parts but media."""
        return [name for name in self._names if not (_PICTURE.fullmatch(name) or _OTHER_MEDIA.fullmatch(name))]

    def names(self, pattern: str) -> list[str]:
        return sorted(name for name in self._names if re.fullmatch(pattern, name, re.IGNORECASE))

    def read(self, name: str) -> bytes:
        return self._archive.read(name)

    def parsed(self, name: str) -> Element:
        if name not in self._parsed:
            self._parsed[name] = self._etree.fromstring(self.read(name), self._etree.XMLParser(resolve_entities=False))
        return self._parsed[name]

    def streamed(self, name: str, *tags: str) -> Iterator[Element]:
        """Each of these elements, when it is complete. It is gone once the next is asked for."""
        for _, element in self._etree.iterparse(self._archive.open(name), tag=tags, resolve_entities=False):
            yield element
            if next(element.iterancestors(element.tag), None) is None:
                element.clear()
                element.getparent().remove(element)

    def related(self, name: str) -> dict[str, str]:
        """The parts that one refers to, by their ids."""
        if (own := relations_of(name)) not in self:
            return {}
        folder = posixpath.dirname(name)
        targets = {each.get("Id"): each.get("Target") for each in self.parsed(own).iter("{*}Relationship")}
        return {key: posixpath.normpath(posixpath.join("/", folder, target))[1:] for key, target in targets.items()}

    def pack(self, names: Iterable[str] | None = None) -> bytes:
        """Some parts, or all but media. Packing some again and again counts against the allowance."""
        with zipfile.ZipFile(data := BytesIO(), "w") as archive:
            for name in self.texts() if names is None else filter(self.__contains__, dict.fromkeys(names)):
                changed = self._etree.tostring(self._parsed[name]) if name in self._parsed else self.replaced.get(name)
                archive.writestr(name, changed or self.read(name))
        self._allowance.unpack(0 if names is None else data.tell())
        return data.getvalue()


def relations_of(name: str) -> str:
    """The part that lists what this one refers to."""
    folder, file = posixpath.split(name)
    return posixpath.join(folder, "_rels", f"{file}.rels")


def attribute(element: Element, name: str) -> str | None:
    """In any namespace."""
    return next((value for key, value in reversed(element.items()) if key.rpartition("}")[2] == name), None)


def tag_of(element: Element) -> str:
    """Without its namespace."""
    return str(element.tag).rpartition("}")[2]
