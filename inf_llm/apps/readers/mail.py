"""Messages and mailboxes, by Python's email."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from email import message_from_bytes
from email.errors import MessageError
from email.header import decode_header
from email.message import Message
from email.utils import collapse_rfc2231_value
from typing import cast

from ...storage.files import decode
from ...system.extras import require
from .allowance import Allowance
from .extract import Extract
from .pages import markdown_of

ReadFile = Callable[[str, bytes, Allowance], Extract]

_HEADERS = ("From", "To", "Cc", "Date", "Subject")
_DATE = rb" .*\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),? .*\d{4}.*"
_FIRST_MESSAGE = re.compile(rb"From \S+%s\n[!-9;-~]+:" % _DATE)
_NEXT_MESSAGE = re.compile(rb"^From \S+(?:%s| *\r?)\n(?=[!-9;-~]+:)" % _DATE, re.MULTILINE)
_QUOTED_FROM = re.compile(rb"^>(>*From )", re.MULTILINE)
_DAMAGE = (ValueError, LookupError, MessageError, RecursionError)
_FOLD = re.compile(r"\r?\n(?=[ \t])")


def is_a_mailbox(data: bytes) -> bool:
    return bool(_FIRST_MESSAGE.match(data))


def read_message(data: bytes, allowance: Allowance, read_file: ReadFile) -> Extract:
    letter = _Letter(allowance, read_file)
    text = "\n\n".join(filter(None, letter.whole(message_from_bytes(data.removeprefix(b"\xef\xbb\xbf")))))
    return Extract(text, gaps=letter.gaps)


def read_mailbox(data: bytes, allowance: Allowance, read_file: ReadFile) -> Extract:
    parts = []
    gaps = []
    for number, message in enumerate(filter(bytes.strip, _NEXT_MESSAGE.split(data)), 1):
        try:
            found = read_message(_QUOTED_FROM.sub(rb"\1", message), allowance, read_file)
        except _DAMAGE as error:
            gaps.append(f"message {number}: {error}")
            continue
        parts.append(({"message": number}, found.text))
        gaps += [f"{gap}, in message {number}" for gap in found.gaps]
    return Extract.of(parts, gaps)


@dataclass
class _Letter:
    """Gives the texts that a mail program shows, and those of the attachments."""

    allowance: Allowance
    read_file: ReadFile
    gaps: list[str] = field(default_factory=list)

    def whole(self, message: Message) -> Iterator[str]:
        charsets = filter(None, message.get_charsets())
        charset = next(charsets, None)
        raw = [(name.title(), value) for name, value in message.raw_items() if name.title() in _HEADERS]
        yield "\n".join(f"{name}: {self._header(value, charset)}" for name, value in raw)
        yield from self._part(message)

    def _part(self, part: Message) -> Iterator[str]:
        children = cast(list[Message], part.get_payload()) if part.is_multipart() else []
        if part.get_content_type() == "multipart/alternative" and children:
            yield from self._best_of(children)
        elif part.is_multipart():
            for child in children:
                yield from self.whole(child) if part.get_content_maintype() == "message" else self._part(child)
        elif part.get_filename() or part.get_content_maintype() not in ("text", "multipart"):
            yield self._attachment(part)
        else:
            yield self._text(part)

    def _best_of(self, alternatives: list[Message]) -> list[str]:
        """A sender lists them from the plainest on, and the plainest may only say where to find the rest."""
        shown = [
            each for each in alternatives if each.is_multipart() or each.get_content_subtype() in ("plain", "html")
        ]
        texts = (list(self._part(each)) for each in reversed(shown or alternatives))
        return next(filter(any, texts), [])

    def _text(self, part: Message) -> str:
        text = self._decoded(cast(bytes, part.get_payload(decode=True)), part.get_content_charset())
        if part.get_content_subtype() == "html":
            page = markdown_of(text)
            self.gaps += page.gaps
            return page.text
        if str(part.get_param("delsp")).lower() == "yes":  # Its lines were broken amid words.
            text = re.sub(r"(?<!^--) \r?\n", "", text, flags=re.MULTILINE)
        return text.replace("\r\n", "\n").strip()

    def _attachment(self, part: Message) -> str:
        name = self._header(collapse_rfc2231_value(part.get_filename() or part.get_content_type()), None)
        try:
            if part.get_content_maintype() == "text" and part.get_content_charset():
                return f"[{name}]\n{self._text(part)}"
            found = self.read_file(name, cast(bytes, part.get_payload(decode=True)), self.allowance)
        except (ValueError, ModuleNotFoundError):
            self.gaps.append(f"the attachment {name}")
            return ""
        self.gaps += [f"{gap}, in the attachment {name}" for gap in found.gaps]
        return f"[{name}]\n{found.text}"

    def _header(self, raw: str, charset: str | None) -> str:
        """Bytes that stand in it as they are have the body's charset."""
        text = self._decoded(_FOLD.sub("", raw).encode("utf-8", "surrogateescape"), charset)
        try:
            words = decode_header(text.encode().decode("latin-1"))
            return "".join(text if isinstance(word, str) else self._decoded(word, own) for word, own in words)
        except _DAMAGE:
            self.gaps.append("a header that is damaged")
            return text

    def _decoded(self, data: bytes, charset: str | None) -> str:
        """A charset's name often stands for its larger kin. What is called ASCII, or nothing, is UTF-8 today."""
        is_named = charset not in (None, "us-ascii", "ascii")
        declared = require("w3lib.encoding", "documents").resolve_encoding(charset) if is_named else None
        return decode(data, None if declared else self.allowance.encoding, declared)
