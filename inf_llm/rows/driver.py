"""The one loop that reads rows: under `model(...)`, the running batch and the lower layers."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..attention.scheduler import Chunk, Pass, sharing_a_pass


@dataclass(frozen=True)
class Pause:
    """A script is about to do a pass's worth of work of its own, and has dealt with its first `done` tokens."""

    done: int = 0


# What it takes to read some tokens. It is resumed only after what it last gave has run. A chunk may share a pass with
# other rows' chunks, and a whole pass runs as it is.
Script = Iterator[Chunk | Pass | Pause]


class Backlog:
    """The tokens that a row has been given. They are numbered from 0, and the first `done` have been dealt with."""

    def __init__(self, earlier: int = 0) -> None:
        """The row already has `earlier` tokens."""
        self.done = self.total = 0
        self._earlier = earlier
        self._scripts: deque[tuple[Script, int]] = deque()  # Each with the total at its end.
        self._next: Chunk | Pass | Pause | None = None

    @property
    def unread(self) -> int:
        return self.total - self.done

    @property
    def horizon(self) -> int:
        return self._earlier + self.total

    def add(self, count: int, script: Callable[[range], Script]) -> Backlog:
        """Give it `count` more tokens. The `script` is told their numbers."""
        given = range(self.total, self.total + count)
        self._scripts.append((script(given), given.stop))
        self.total = given.stop
        return self

    def peek(self) -> Chunk | Pass | Pause | None:
        """None at the end. The row's earlier passes must have run."""
        while self._next is None and self._scripts:
            self._next = next(self._scripts[0][0], None)
            if self._next is None:
                self.done = self._scripts.popleft()[1]
        if isinstance(self._next, Pause):
            self.done = max(self.done, self._next.done)
        return self._next

    def take(self) -> Chunk:
        chunk = self.peek()
        self._next = None
        assert isinstance(chunk, Chunk)
        if chunk.given:
            self.done = chunk.given.stop
        return chunk

    def take_pass(self) -> Pass:
        work = self.peek()
        self._next = None
        assert isinstance(work, Pass)
        return work

    def resume(self) -> None:
        """Let the script do the work for which it paused."""
        self._next = None
        self.peek()


Run = Callable[[Sequence[Backlog], Pass], None]  # Runs the model on a chunk of each of these.


def advance(backlogs: Iterable[Backlog], chunk_size: int, run: Run) -> None:
    """One pass, or the work of one pause, for the rows nearest their end."""
    waiting = sorted((each for each in backlogs if each.unread and each.peek()), key=lambda each: each.unread)
    if not waiting:
        return
    if isinstance(waiting[0].peek(), Pause):
        waiting[0].resume()
        return
    if isinstance(waiting[0].peek(), Pass):
        work = waiting[0].take_pass()
        run(waiting[:1] * len(work.chunks), work)
        return
    upcoming = {each: each.peek() for each in waiting}
    ready = {each: chunk for each, chunk in upcoming.items() if isinstance(chunk, Chunk)}
    sharing = set(sharing_a_pass(list(ready.values()), chunk_size))
    chosen = [each for number, each in enumerate(ready) if number in sharing]
    run(chosen, pass_of(chosen, waiting))


def pass_of(backlogs: Sequence[Backlog], everyone: Iterable[Backlog] = ()) -> Pass:
    """The next chunk of each of these rows, whatever that costs."""
    chunks = [backlog.take() for backlog in backlogs]
    stored = chunks[0].row.store.too_long_to_store
    upcoming = sum(backlog.unread for backlog in everyone if backlog.horizon < stored)
    return Pass(chunks, upcoming, max([backlog.horizon for backlog in backlogs]))
