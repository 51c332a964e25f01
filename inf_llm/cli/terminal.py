"""What reaches the terminal stays text."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from ..plain_text import without_controls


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


@contextmanager
def token_progress(description: str, delay: float = 0, transient: bool = False) -> Iterator[Callable[[int, int], None]]:
    """A progress callback that draws a bar, with the time left, on stderr."""
    pace = 0.2 if sys.stderr.isatty() else 10
    with tqdm(
        desc=description,
        unit=" tokens",
        unit_scale=True,
        delay=delay,
        mininterval=pace,
        smoothing=0.1,
        leave=not transient,
    ) as bar:

        def update(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)
            if transient and done == total:
                bar.close()

        yield update


reading_progress = functools.partial(token_progress, "reading", delay=0.5)
