"""What reaches the terminal stays text."""

from __future__ import annotations

import sys

from tqdm import tqdm

from ..display.plain_text import without_controls


def printable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return without_controls(text).encode(encoding, "backslashreplace").decode(encoding)


def say(text: str = "", end: str = "\n", dim: bool = False) -> None:
    """What is `dim` is no part of the answer, so it stays out of a pipe."""
    if dim and not sys.stdout.isatty():
        print(printable(text), end=end, flush=True, file=sys.stderr)
    else:
        print(f"\x1b[2m{printable(text)}\x1b[22m" if dim else printable(text), end=end, flush=True)


def note(text: str) -> None:
    tqdm.write(printable(text), file=sys.stderr)
