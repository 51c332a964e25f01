"""Office files, EPUB and RTF. anydoc's hosted OCR serves only PDF, which it is never given."""

from __future__ import annotations

import re
from functools import partial

from ...storage.files import decode
from . import excel, open_document, open_xml, pages
from .allowance import Allowance
from .blocks import text_of
from .extract import Extract, Reader, counted
from .package import OLE_START, Package

_RTF_ASIDE = re.compile(rb"\{\\(?:\*\\)?(header|footer|annotation)[lrf]?(?![a-z]) ?")
# The first word that follows, unless that is a footnote's own number.
_RTF_SHIFT = re.compile(rb"\\(super|sub)(?![a-z])((?:\s*\\(?!chftn|u-?\d)[a-z]+-?\d*)*+) ?(?=[^{}\\]|\\['u])")
_SHIFTED = re.compile(rb"<su([pb])\b[^<>]*(?<!/)>")
_MARKS = {b"super": b"^", b"sub": b"_", b"p": b"^", b"b": b"_"}
_OLDER = "any comments, headers, pictures, hidden rows and raised characters of this older format"


def _read_epub(data: bytes, allowance: Allowance) -> Extract:
    package = Package(data, allowance)
    if "META-INF/rights.xml" in package:
        raise ValueError("it is protected by DRM")
    for name in package.names(r".*\.x?html?"):
        package.replaced[name] = _SHIFTED.sub(lambda found: found[0] + _MARKS[found[1]], package.read(name))
    return Extract(text_of(package.pack(), "epub"), gaps=counted(package.pictures, "picture"))


def _read_rtf(data: bytes, allowance: Allowance) -> Extract:
    shown = _RTF_ASIDE.sub(lambda found: b"{ (Comment) " if found[1] == b"annotation" else b"{", data)
    shown = _RTF_SHIFT.sub(lambda found: b"\\%s%s %s" % (found[1], found[2], _MARKS[found[1]]), shown)
    return Extract(text_of(shown, "rtf"), gaps=counted(data.count(b"{\\pict"), "picture"))


def _read_binary(kind: str, data: bytes, allowance: Allowance) -> Extract:
    if not data.startswith(OLE_START):
        Package(data, allowance)  # For its limits.
    return Extract(text_of(data, kind), gaps=[_OLDER])


def _read_older(own: Reader, newer: Reader, data: bytes, allowance: Allowance) -> Extract:
    """Programs export all sorts of formats under these suffixes, since Office opens them all."""
    start = decode(data[:2000], "latin-1").lstrip() if not data.startswith((OLE_START, b"PK")) else ""
    if "<?mso-application" in start or "urn:schemas-microsoft-com:office:spreadsheet" in start:
        raise ValueError("it is in the XML of Office 2003; save it in today's format")
    readers: dict[str, Reader] = {"{\\rtf": _read_rtf, "<": pages.read, "MIME-": pages.read_archive}
    if reader := next((reader for mark, reader in readers.items() if start.startswith(mark)), None):
        return reader(data, allowance)
    if start:
        return Extract(decode(data, allowance.encoding))
    return (own if data.startswith(OLE_START) else newer)(data, allowance)


READERS: dict[str, Reader] = {
    **dict.fromkeys((".docx", ".docm", ".dotx"), open_xml.read_text),
    **dict.fromkeys((".pptx", ".pptm", ".ppsx"), open_xml.read_slides),
    **dict.fromkeys((".xlsx", ".xlsm"), excel.read),
    ".odt": open_document.read_text,
    ".odp": open_document.read_slides,
    ".ods": open_document.read_sheets,
    ".epub": _read_epub,
    ".rtf": _read_rtf,
    ".doc": partial(_read_older, partial(_read_binary, "doc"), open_xml.read_text),
    ".ppt": partial(_read_older, partial(_read_binary, "ppt"), open_xml.read_slides),
    ".xls": partial(_read_older, excel.read_older, excel.read),
    ".xlsb": partial(_read_binary, "xlsx"),
}
