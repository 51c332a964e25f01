"""Finds the files of a folder, as git would."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

_Rules = list[tuple[Path, GitIgnoreSpec]]


class Listed(NamedTuple):
    """A file; or anything else that cannot be read, with the `problem`."""

    path: Path
    problem: str | None = None


def walk(folder: Path) -> Iterator[Listed]:
    """In order, but for what is hidden or ignored. Links are followed, and no folder is entered twice."""
    above = folder.resolve().parents
    root = next((i for i, each in enumerate((folder.resolve(), *above)) if os.path.exists(each / ".git")), 0)  # noqa: PTH110
    rules = [rule for each in reversed(above[:root]) for rule in _rules_in(each, each)]
    is_ignored = _is_ignored(folder.resolve(), True, rules)  # Then the user has asked for it by name.
    return _walk(folder, folder.resolve(), [] if is_ignored else rules, {folder.resolve(): folder})


def _walk(folder: Path, place: Path, rules: _Rules, entered: dict[Path, Path]) -> Iterator[Listed]:
    """`place` is where the rules take the folder to be, which for a link is not where it leads."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        yield Listed(folder, f"the folder cannot be entered ({error.strerror})")
        return
    rules = rules + _rules_in(folder, place)
    for path in paths:
        is_folder = os.path.isdir(path)  # noqa: PTH112 (raises nothing)
        if path.name.startswith(".") or _is_ignored(place / path.name, is_folder, rules):
            continue
        if not is_folder:
            yield _file(path)
        elif any(path.resolve() in each.parents for each in list(entered)[:1]):
            yield Listed(path, "it links to a folder that holds this one")
        elif entered.setdefault(path.resolve(), path) == path:
            yield from _walk(path, place / path.name, rules, entered)


def _file(path: Path) -> Listed:
    try:
        path.stat()
    except OSError as error:
        return Listed(path, error.strerror)
    return Listed(path) if path.is_file() else Listed(path, "it is not a plain file")


def _rules_in(folder: Path, place: Path) -> _Rules:
    """Like git, it passes over a line that makes no sense, and a file that it cannot read."""
    lines = []
    with suppress(OSError):
        if (folder / ".gitignore").is_file():
            lines = os.fsdecode((folder / ".gitignore").read_bytes()).removeprefix("\ufeff").splitlines()
    return [(place, GitIgnoreSpec.from_lines(filter(_is_a_rule, lines)))] if lines else []


def _is_a_rule(line: str) -> bool:
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True


def _is_ignored(place: Path, is_folder: bool, rules: _Rules) -> bool:
    """The deepest file that has a rule for it decides."""
    for folder, spec in reversed(rules):
        name = place.relative_to(folder).as_posix() + "/" * is_folder
        if (is_ignored := spec.check_file(name).include) is not None:
            return is_ignored
    return False
