"""What every protocol's reply does."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from ....storage.json_files import Json
from ..engine import Event, Job
from ..errors import ApiError


class Reply(ABC):
    """It is given the engine's events, and gives the chunks of a stream for each, or in the end the whole."""

    names_its_events = True  # A stream says each chunk's type twice: within it, and as the event's name.

    def __init__(self, jobs: Sequence[Job], copies: int = 1) -> None:
        self._jobs = jobs
        self._firsts = jobs[::copies]
        self._generated = 0

    @property
    def tokens(self) -> dict[str, int]:
        return {
            "prompt": sum(map(_length, self._firsts)),
            "cached": sum(job.own_tokens for job in self._firsts),
            "completion": self._generated,
        }

    @property
    def true_work(self) -> dict[str, int]:
        """How many tokens of its prompts were read and reused. That depends on other callers, so none may be told."""
        return self._work(lambda job: job.reused_tokens)

    @property
    def own_work(self) -> dict[str, int]:
        """The same, as far as it follows from the caller's own requests."""
        return self._work(lambda job: job.own_tokens + job.own_piece_tokens)

    def _work(self, reused_by: Callable[[Job], int]) -> dict[str, int]:
        done = [job for job in self._firsts if job.is_read]
        reused = sum(map(reused_by, done))
        return {"read": sum(map(_length, done)) - reused, "reused": reused}

    def add(self, event: Event) -> list[Json]:
        self._generated += event.piece.token is not None
        return self._chunks(event)

    @abstractmethod
    def _chunks(self, event: Event) -> list[Json]: ...

    def last_chunks(self, error: ApiError | None) -> Sequence[Json | str]:
        return self._failure(error) if error else ()

    @abstractmethod
    def _failure(self, error: ApiError) -> list[Json]: ...

    @abstractmethod
    def whole(self) -> Json: ...


def _length(job: Job) -> int:
    return len(job.request.prompt) + len(job.request.scored)
