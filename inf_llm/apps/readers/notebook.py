"""Jupyter's notebooks."""

from __future__ import annotations

import json
import re

from ...storage.files import decode
from ...storage.json_files import Json
from .allowance import Allowance
from .extract import Extract, counted
from .pages import markdown_of

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_STANDS_FOR_AN_OBJECT = re.compile(r"<[\w. ]+>")


def read(data: bytes, allowance: Allowance) -> Extract:
    cells = json.loads(decode(data, allowance.encoding))["cells"]
    parts = []
    pictures = 0
    for number, cell in enumerate(cells, 1):
        outputs = cell.get("outputs", ())
        texts = ("".join(cell["source"]), *map(_shown, outputs))
        parts.append(({"cell": number}, "\n\n".join(filter(None, map(str.strip, texts)))))
        pictures += len(cell.get("attachments") or ())
        pictures += sum(any(kind.startswith("image/") for kind in output.get("data", ())) for output in outputs)
    return Extract.of((part for part in parts if part[1]), counted(pictures, "picture"))


def _shown(output: Json) -> str:
    if output.get("output_type") == "error":
        error = f"{output.get('ename')}: {output.get('evalue')}"
        traceback = _COLOURS.sub("", "\n".join(output.get("traceback", ())))
        return traceback if error in traceback else f"{traceback}\n{error}"
    forms = {kind: "".join(value) for kind, value in output.get("data", {}).items() if kind.startswith("text/")}
    plain = _COLOURS.sub("", "".join(output.get("text", forms.get("text/plain", ""))))
    if "text/html" in forms and (not plain or _STANDS_FOR_AN_OBJECT.match(plain)):
        plain = markdown_of(forms["text/html"]).text or plain
    return forms.get("text/markdown") or forms.get("text/latex") or plain
