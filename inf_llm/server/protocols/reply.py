"""What every protocol's reply does."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ...storage.json_files import Json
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
            "prompt": sum(len(job.request.prompt) + len(job.request.scored) for job in self._firsts),
            "cached": sum(job.own_tokens for job in self._firsts),
            "completion": self._generated,
        }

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
