"""Progress of long work, and the one bar that shows it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol, Self, TypeVar

from tqdm import tqdm

Progress = Callable[[int, int], None]  # (done, in all)
Result = TypeVar("Result")
Work = Generator[tuple[int, int], None, Result]  # It yields its progress between passes, so that others may run.

_PATIENCE = 2  # Seconds.


def unwatched(done: int, total: int) -> None:
    """The Progress of work that no one watches."""


def within(progress: Progress, earlier: int, total: int) -> Progress:
    """For a part of some larger work."""
    return lambda done, _: progress(earlier + done, total)


def watched(work: Work[Result], progress: Progress) -> Work[Result]:
    """The same work, which also tells `progress`."""
    while True:
        try:
            state = next(work)
        except StopIteration as end:
            result: Result = end.value
            return result
        progress(*state)
        yield state


def finish(work: Work[Result], progress: Progress | None = None) -> Result:
    results = []

    def keeping_the_result() -> Work[None]:
        results.append((yield from work))

    for done, total in keeping_the_result():
        (progress or unwatched)(done, total)
    return results[0]


@contextmanager
def waiting(description: str) -> Iterator[None]:
    """A line on stderr that counts the seconds, once there have been two."""
    interval = 0.5 if sys.stderr.isatty() else 10
    is_done = threading.Event()

    def count() -> None:
        with tqdm(desc=description, bar_format="{desc} [{elapsed}]", delay=_PATIENCE, leave=False, miniters=0) as bar:
            is_done.wait(_PATIENCE)
            while not is_done.is_set():
                bar.update(0)
                is_done.wait(interval)

    thread = threading.Thread(target=count, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


class Reusing(Protocol):
    tokens_reused: int


@dataclass
class ProgressBar:
    """A Progress that draws on stderr, once the work has taken `delay` seconds.

    If it is `transient`, it vanishes when the work is done, and can then serve other work. Given a store of
    `pieces`, it says how many of the tokens so far were reused.
    """

    description: str = "reading"
    delay: float = 0.5
    transient: bool = False
    unit: str = " tokens"
    pieces: Reusing | None = None
    _bar: tqdm | None = field(default=None, init=False)
    _reused_before: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.close()

    def __call__(self, done: int, total: int) -> None:
        if self.transient and self._bar is not None and done < self._bar.n:  # Other work has begun.
            self.close()
        if self._bar is None:
            self._bar = self._open()
        self._bar.total = total
        if reused := self._reused - self._reused_before:
            self._bar.set_postfix_str(f"{max(done - reused, 0):,} read, {reused:,} reused", refresh=False)
        self._bar.update(done - self._bar.n)
        if self.transient and done == total:
            self.close()

    def __enter__(self) -> Self:
        self._bar = self._open()  # The first stretch of work counts towards the time left.
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
        self._reused_before = self._reused

    @property
    def _reused(self) -> int:
        return self.pieces.tokens_reused if self.pieces else 0

    def _open(self) -> tqdm:
        return tqdm(
            desc=self.description,
            unit=self.unit,
            unit_scale=True,
            delay=self.delay,
            mininterval=0.2 if sys.stderr.isatty() else 10,
            smoothing=0.1,
            leave=not self.transient,
        )
