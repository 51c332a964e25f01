"""What reaches the terminal stays text."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Control characters, escape codes among them, are spelled out. Tabs and line ends stay."""
    text = _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str = "", end: str = "\n") -> None:
    print(printable(text), end=end, flush=True)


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
