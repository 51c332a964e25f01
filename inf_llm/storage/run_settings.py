"""The settings that a run was begun with, by this release or an earlier one. It goes on only under the same."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .json_files import Json

_SEARCH_VERSION = 2  # Goes up when passages are found or read in another way.

# What a run that does not name these was made with.
ATTENTION_BEFORE = {"reread": 0, "memory": "full", "search": None}
_SOURCE_CHARS_BEFORE = 5000


@dataclass(frozen=True)
class StoredSettings:
    """`fields` are empty for a run that has not begun. It lies at `path`, which the user chose with `flag`."""

    fields: Json
    path: Path
    flag: str

    @property
    def predates_views(self) -> bool:
        attention = self.fields.get("attention")
        return isinstance(attention, dict) and "reread" not in attention

    @property
    def default_source_chars(self) -> int | None:
        """Before passages filled the budget, they had a fixed size."""
        return _SOURCE_CHARS_BEFORE if self.fields and "max_source_chars" not in self.fields else None

    def search_version(self, has_searched: Callable[[], bool]) -> int:
        """A run that began under the first way to search, but has found no passages yet, can go on under this one."""
        if not self.fields:
            return _SEARCH_VERSION
        if "search" in self.fields:
            return int(self.fields["search"])
        attention = self.fields.get("attention")
        has_views = isinstance(attention, dict) and attention.get("reread")
        may_search = has_views or self.fields.get("method", "attention") != "attention"
        return 1 if may_search and has_searched() else _SEARCH_VERSION

    def require_same_search(self, settings: Json) -> None:
        """Before a run gets more results."""
        if settings["search"] != _SEARCH_VERSION:
            raise ValueError(
                f"{self.path} was begun by a release that found passages in another way, and one run must not mix two "
                f"methods. Its results stand; choose another {self.flag} to run it again"
            )

    def require_same(self, settings: Json) -> None:
        if differences := list(_differences(self._upgraded(), settings, "")):
            raise ValueError(
                f"{self.path} holds a different run: {'; '.join(differences)}. "
                f"Choose another {self.flag}, or remove it to run it again"
            )

    def merged_with(self, settings: Json) -> Json:
        """What a run began with stands, and what it did not record is added. It still shows that it predates views."""
        merged = settings | self.fields | {"truncation": settings.get("truncation")}
        if self.predates_views:
            attention = settings["attention"].items()
            merged["attention"] = {name: value for name, value in attention if name not in ATTENTION_BEFORE}
        return merged

    def _upgraded(self) -> Json:
        fields = dict(self.fields)
        if fields.get("truncation") is None:  # It may be turned on, since it changes only records that failed.
            fields.pop("truncation", None)
        if "dtype" in fields:
            fields.setdefault("quantization", None)
        if isinstance(fields.get("attention"), dict):
            fields["attention"] = ATTENTION_BEFORE | fields["attention"]
        return fields


def _differences(old: Json, new: Json, prefix: str) -> Iterator[str]:
    """A setting that only one side knows came with another release, and is not held against the run."""
    for name in sorted(old.keys() & new.keys()):
        if isinstance(old[name], dict) and isinstance(new[name], dict) and name != "chat_template_kwargs":
            yield from _differences(old[name], new[name], f"{prefix}{name}.".removeprefix("tasks."))
        elif old[name] != new[name]:
            yield f"{prefix}{name} was {old[name]!r:.60} and is now {new[name]!r:.60}"
