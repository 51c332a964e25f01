"""The files that a user names, as text."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ...storage.files import NotTextError, decode, read_bytes, read_stream
from .allowance import MAX_TEXT_CHARS, Allowance
from .extract import Extract, Section
from .folders import Listed, walk
from .kinds import MAX_BYTES, PDF_START, READERS, extract

logger = logging.getLogger("inf_llm")

_MAX_FILES = 100_000
_SAMPLE = 2**12
_GAPS_SHOWN = 40  # Files.


@dataclass(frozen=True)
class TextFile:
    """`path` is None for standard input. `stamp` changes when the file does, and is None if it cannot be read twice.

    What cannot be read at all has no text, and one gap.
    """

    name: str
    path: Path | None
    text: str
    stamp: str | None = None
    sections: Sequence[Section] = ()
    gaps: Sequence[str] = ()


class Candidate(NamedTuple):
    """A file before it is read. If it `is_named` by the user, a failure to read it is an error."""

    name: str
    path: Path
    stamp: str | None
    problem: str | None = None
    is_named: bool = False


def read_files(names: Sequence[str], encoding: str | None) -> list[TextFile]:
    """Files, folders, and "-" for standard input. What cannot be read of them is named in one warning."""
    files: dict[Path | None, TextFile] = {}
    for name in names:
        if name == "-":
            files[None] = _parsed(Candidate("stdin", Path(), None, is_named=True), None, encoding)
            continue
        own = _within_the_limit(
            _read(each, encoding) for each in _small_enough(name, candidates(name, Path(name)), encoding)
        )
        files |= {file.path: file for file in own}
        if not any(file.text for file in own):
            report_gaps(own)
            raise ValueError(f"{name} has no text files")
    report_gaps(_within_the_limit(files.values()))
    return list(files.values())


def read_again(changed: Sequence[Candidate], encoding: str | None) -> list[TextFile]:
    """What can no longer be read has no text."""
    files = _within_the_limit(_read(each._replace(is_named=False), encoding) for each in changed)
    report_gaps(files)
    return files


def candidates(name: str, path: Path) -> list[Candidate]:
    """What lies at `path` just now, under the `name` that the user gave it."""
    path = path.expanduser()
    if not path.is_dir():
        return [Candidate(name, path.resolve() if path.is_file() else path, _stamp_of(path), is_named=True)]
    listed = list(islice(walk(path), _MAX_FILES + 1))
    if len(listed) > _MAX_FILES:
        raise ValueError(f"{name} has more than the limit of {_MAX_FILES:,} files")
    return [_candidate(str(name / each.path.relative_to(path)), each) for each in listed]


def report_gaps(files: Iterable[TextFile]) -> None:
    lines = [f"  {file.name}: {'; '.join(file.gaps)!s:.500}" for file in files if file.gaps]
    if len(lines) > _GAPS_SHOWN:
        lines[_GAPS_SHOWN:] = [f"  and parts of {len(lines) - _GAPS_SHOWN:,} more files, which `ask --json` lists"]
    if lines:
        logger.warning("not read:\n%s", "\n".join(lines))


def _candidate(name: str, listed: Listed) -> Candidate:
    if listed.problem:
        return Candidate(name, listed.path.absolute(), listed.problem, listed.problem)
    return Candidate(name, listed.path.resolve(), _stamp_of(listed.path))


def _stamp_of(path: Path) -> str | None:
    """A copy can keep a file's size and its time of change, but not its inode's."""
    if not os.path.isfile(path):  # noqa: PTH113 (raises nothing)
        return None
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def _small_enough(name: str, found: Sequence[Candidate], encoding: str | None) -> list[Candidate]:
    """Plain files are judged by their first bytes, so that too much text is refused before any is read."""
    judged = []
    size = 0
    for each in found:
        is_plain = not (each.is_named or each.problem or each.path.suffix.lower() in (*READERS, ".gz"))
        if is_plain and _is_binary(each.path, encoding):
            each = each._replace(problem="it is not a text file")
        elif is_plain and (own := int((each.stamp or "0").split()[0])) <= MAX_BYTES:
            size += own
        judged.append(each)
    if size > MAX_BYTES:
        raise ValueError(f"{name} has more text than the limit of {MAX_BYTES:,} bytes")
    return judged


def _is_binary(path: Path, encoding: str | None) -> bool:
    with suppress(OSError), path.open("rb") as file:
        sample = file.read(_SAMPLE)
        try:
            decode(sample, encoding or "utf-8")
        except NotTextError:
            return not sample.startswith(PDF_START)
    return False


def _within_the_limit(files: Iterable[TextFile]) -> list[TextFile]:
    kept = []
    characters = 0
    for file in files:
        characters += len(file.text)
        if characters > MAX_TEXT_CHARS:
            raise ValueError(f"with {file.name}, the text passes the limit of {MAX_TEXT_CHARS:,} characters")
        kept.append(file)
    return kept


def _read(candidate: Candidate, encoding: str | None) -> TextFile:
    if candidate.problem:
        return TextFile(candidate.name, candidate.path, "", candidate.stamp, gaps=[candidate.problem])
    return _parsed(candidate, candidate.path, encoding)


def _parsed(candidate: Candidate, path: Path | None, encoding: str | None) -> TextFile:
    try:
        data = read_bytes(path, MAX_BYTES) if path else read_stream(sys.stdin.buffer, "it", MAX_BYTES)
        found = extract(candidate.name, data, Allowance(encoding)) if data else Extract("")
        if candidate.is_named and not found.text.strip():
            raise ValueError("; ".join(["it has no text", *found.gaps[:3]]))
    except (ValueError, OSError, ModuleNotFoundError) as error:
        problem = f"{error}; name its encoding with --encoding" if isinstance(error, UnicodeError) else str(error)
        if candidate.is_named:
            raise ValueError(f"{candidate.name}: {problem}") from error
        found = Extract("", gaps=[problem])
    if not found.text.strip():
        found = Extract("", gaps=found.gaps)
    return TextFile(candidate.name, path, found.text, candidate.stamp, found.sections, found.gaps)
