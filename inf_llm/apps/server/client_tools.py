"""Tools that a client runs itself, as the functions that a model is shown."""

from __future__ import annotations

import json
from collections.abc import Mapping

from ...storage.json_files import Json

_TEXT = {"type": "string"}
_WHOLE = {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT}
_EDITS = {
    "path": _TEXT,
    "file_text": _TEXT,
    "old_str": _TEXT,
    "new_str": _TEXT,
    "insert_line": _WHOLE,
    "insert_text": _TEXT,
    "view_range": {"type": "array", "items": _WHOLE},
}


def _taking(description: str, required: list[str], **properties: object) -> Json:
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"description": description, "parameters": parameters}


def _one_of(words: str) -> Json:
    return _TEXT | {"enum": words.split()}


# A request gives only the type of these, since their makers' models know them by heart.
BUILT_IN = {
    "bash": _taking("Run a command in a shell that stays open.", ["command"], command=_TEXT),
    "text_editor": _taking(
        "View a file or a folder, create a file, replace old_str by new_str, or insert text after a line.",
        ["command", "path"],
        command=_one_of("view create str_replace insert"),
        **_EDITS,
    ),
    "memory": _taking(
        "Keep notes between conversations, as files under /memories.",
        ["command"],
        command=_one_of("view create str_replace insert delete rename"),
        old_path=_TEXT,
        new_path=_TEXT,
        **_EDITS,
    ),
    "local_shell": _taking("Run a program with its arguments.", ["command"], command=_TEXTS, working_directory=_TEXT),
    "shell": _taking("Run commands in a shell.", ["commands"], commands=_TEXTS, timeout_ms=_WHOLE),
    "apply_patch": _taking(
        "Create, change or delete one file. In the diff, @@ opens a hunk, and each line starts with +, - or a space.",
        ["type", "path"],
        type=_one_of("create_file update_file delete_file"),
        path=_TEXT,
        diff=_TEXT,
    ),
}


def taking_free_text(description: str | None, format: Mapping[str, object] | None) -> Json:
    """A custom tool's input is one string. Its grammar is shown to the model, and is not enforced."""
    grammar = (format or {}).get("grammar", format)
    definition = grammar.get("definition") if isinstance(grammar, Mapping) else None
    rule = {"description": f"It follows this grammar:\n{definition}"} if definition else {}
    return _taking(description or "", ["input"], input=_TEXT | rule)


def free_text_of(arguments: Mapping[str, object]) -> str:
    """A model may give that string another name."""
    values = [arguments["input"]] if "input" in arguments else list(arguments.values())
    is_one_string = len(values) == 1 and isinstance(values[0], str)
    return str(values[0]) if is_one_string else json.dumps(arguments, ensure_ascii=False)
