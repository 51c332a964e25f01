"""The settings that a run was begun with, by this release or an earlier one. It goes on only under the same."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .json_files import Json

# Stored as "search". 2 and 4 changed how passages are found and read, 3 the mass lookup, and 5 both.
_METHOD_VERSION = 5
# What a run that does not name these was made with.
ATTENTION_BEFORE: Json = {"reread": 0, "memory": "full", "search": None, "yarn": None}
_SOURCE_CHARS_BEFORE = 5000


@dataclass(frozen=True)
class StoredSettings:
    """`fields` are empty for a run that has not begun. It lies at `path`, which the user chose with `flag`."""

    fields: Json
    path: Path
    flag: str

    @property
    def default_source_chars(self) -> int | None:
        """Before passages filled the budget, they had a fixed size."""
        return _SOURCE_CHARS_BEFORE if self.fields and "max_source_chars" not in self.fields else None

    @property
    def memory(self) -> str | None:
        attention = self.fields.get("attention")
        return (ATTENTION_BEFORE | attention)["memory"] if isinstance(attention, dict) else None

    def method_version(self, settings: Json, longest_row: Callable[[], int]) -> int:
        """A run goes on under this release's, unless it has a result that this one would have reached another way."""
        begun = self._begun_under
        if not self.fields or begun >= _METHOD_VERSION:
            return max(begun, _METHOD_VERSION)
        if self.fields.get("method", "attention") != "attention":
            return begun if longest_row() else _METHOD_VERSION
        attention = settings["attention"] | self.fields.get("attention", {})
        return begun if longest_row() > _longest_unchanged(attention, begun) else _METHOD_VERSION

    def require_same_method(self, settings: Json) -> None:
        """Before a run gets more results."""
        if settings["search"] != _METHOD_VERSION:
            raise ValueError(
                f"{self.path} was begun by a release that read long prompts in another way, and one run must not mix "
                f"two methods. Its results stand; choose another {self.flag} to run it again"
            )

    def require_same(self, settings: Json) -> None:
        if differences := list(_differences(self._upgraded(), settings, "")):
            raise ValueError(
                f"{self.path} holds a different run: {'; '.join(differences)}. "
                f"Choose another {self.flag}, or remove it to run it again"
            )

    def merged_with(self, settings: Json) -> Json:
        """What a run began with stands, and what it did not record is added."""
        merged = settings | self.fields | {name: settings.get(name) for name in ("truncation", "search")}
        if self._begun_under < settings.get("search", 0):
            merged["attention"] = settings["attention"]
        return merged

    @property
    def _begun_under(self) -> int:
        return int(self.fields.get("search", 1))

    def _upgraded(self) -> Json:
        fields = {name: value for name, value in self.fields.items() if name != "search"}
        if fields.get("truncation") is None:  # It may be turned on, since it changes only records that failed.
            fields.pop("truncation", None)
        if "stop" in fields:  # Records' own options were once passed over.
            fields.setdefault("own_options", False)
        if "dtype" in fields:
            fields.setdefault("quantization", None)
        if isinstance(fields.get("attention"), dict):
            fields["attention"] = ATTENTION_BEFORE | fields["attention"]
            if self._begun_under < 3 and fields["attention"]["memory"] == "full":
                del fields["attention"]["reread"]  # Its default has changed, and no result that needed it goes on.
        return fields


def _longest_unchanged(attention: Json, begun: int) -> float:
    """The longest row that the method of that version read just as today's does."""
    is_mass = attention["type"] == "inf-llm" and attention["lookup"] == "mass"
    fitting: int = attention["n_init"] + attention["n_local"] + (attention["topk"] + 1) * attention["block_size"]
    if begun < 3:
        return fitting if is_mass or (attention["type"] == "inf-llm" and attention["reread"]) else math.inf
    if (is_mass or attention["reread"]) and attention["memory"] in ("full", "auto"):
        return max(fitting, int(attention["exact_window"]))
    if begun == 3 and attention["reread"]:
        return max(fitting, int(attention["exact_window"]), int(attention["viewless_window"]))
    return math.inf


def _differences(old: Json, new: Json, prefix: str) -> Iterator[str]:
    """A setting that only one side knows came with another release, and is not held against the run."""
    for name in sorted(old.keys() & new.keys()):
        if isinstance(old[name], dict) and isinstance(new[name], dict) and name != "chat_template_kwargs":
            yield from _differences(old[name], new[name], f"{prefix}{name}.".removeprefix("tasks."))
        elif old[name] != new[name]:
            yield f"{prefix}{name} was {old[name]!r:.60} and is now {new[name]!r:.60}"
