"""The worker that owns the model. Jobs join and leave its batch between steps."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from transformers import PreTrainedTokenizerBase

from ..generation.prompts import common_start
from ..generation.request import Piece, Request, TokenScore
from ..generation.row import Row
from ..generation.running_batch import RunningBatch
from ..hf.runner import Runner
from .prefix_cache import PrefixCache
from .schemas import ApiError

logger = logging.getLogger("inf_llm")


@dataclass(frozen=True)
class Limits:
    batch_size: int
    max_queue: int
    max_tokens: int
    max_body_bytes: int
    prefix_cache_bytes: int


@dataclass(frozen=True)
class Event:
    """A piece of one job's reply, with the scores that came since its last."""

    job: Job
    piece: Piece
    scores: Sequence[TokenScore]


@dataclass(eq=False)
class Job:
    """`request` has the whole prompt; the engine finds the context. `emit` is called on the worker's thread."""

    index: int
    request: Request
    emit: Callable[[Event | ApiError], object]
    is_cancelled: bool = False
    cached_tokens: int = 0
    scores_sent: int = 0


class Engine:
    def __init__(self, runner: Runner, tokenizer: PreTrainedTokenizerBase, limits: Limits, chunk_size: int) -> None:
        self.runner = runner
        self.limits = limits
        self._tokenizer = tokenizer
        self._chunk_size = chunk_size
        self._waiting: list[Job] = []
        self._running: dict[Row, Job] = {}
        self._changed = threading.Condition()
        self._is_stopping = False
        self._decoding_credit = 0.0
        self._start_afresh()
        self._thread = threading.Thread(target=self._work, name="inf_llm engine", daemon=True)
        self._thread.start()

    @property
    def load(self) -> dict[str, int]:
        return {"running": len(self._running), "waiting": len(self._waiting)}

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            if len(self._waiting) + len(jobs) > self.limits.max_queue:
                raise ApiError(429, f"the queue of {self.limits.max_queue} is full; try again later")
            self._waiting += jobs
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._is_stopping = True
            self._changed.notify()
        self._thread.join()

    def _start_afresh(self) -> None:
        self._batch = RunningBatch(self.runner, self._tokenizer, self._chunk_size)
        self._prefixes = PrefixCache(self._batch.origin, self.limits.prefix_cache_bytes)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_stopping or self._waiting or self._running)
                if self._is_stopping:
                    return
                self._waiting = [job for job in self._waiting if not job.is_cancelled]
                waiting = list(self._waiting)
            try:
                self._admit(waiting)
                self._step()
            except Exception as error:  # The rows and their store are in an unknown state, but the server goes on.
                logger.exception("a step failed: %r", error)
                failed, self._running = self._running, {}
                self._start_afresh()
                for job in failed.values():
                    job.emit(ApiError(500, f"the model failed: {type(error).__name__}"))

    def _admit(self, waiting: list[Job]) -> None:
        for row in [row for row, job in self._running.items() if job.is_cancelled]:
            self._batch.rows.remove(row)
            del self._running[row]
        for job in waiting:
            if len(self._running) == self.limits.batch_size:
                return
            if self._is_being_read(job.request.prompt):
                continue
            with self._changed:
                self._waiting.remove(job)
            try:
                context = self._prefixes.find(job.request.prompt)
                rest, job.cached_tokens = job.request.prompt[len(context) :], len(context)
                (row,) = self._batch.add(
                    [replace(job.request, context=context, prompt=rest, on_body=self._prefixes.add)]
                )
                self._running[row] = job
            except (ValueError, MemoryError, RuntimeError, OSError) as error:
                job.emit(ApiError(400 if isinstance(error, ValueError | MemoryError) else 500, str(error)))

    def _is_being_read(self, prompt: Sequence[int]) -> bool:
        """Whether a row has yet to read a long stretch that this prompt shares; waiting for it is cheaper."""
        return bool(self.limits.prefix_cache_bytes) and any(
            common_start(job.request.prompt, prompt) > job.cached_tokens + self._chunk_size
            for row, job in self._running.items()
            if row.reading.done < row.reading.body
        )

    def _step(self) -> None:
        """While there is both, reading and decoding get half of the time each. A short prompt does not wait."""
        unread = [row.unread for row in self._running if row.unread]
        is_replying = len(unread) < len(self._running)
        read = bool(unread) and (not is_replying or self._decoding_credit <= 0 or min(unread) < self._chunk_size)
        start = time.monotonic()
        pieces = self._batch.step(decode=not read, read=read)
        seconds = time.monotonic() - start
        self._decoding_credit = seconds if read else self._decoding_credit - seconds
        rows = {row.number: row for row in self._running}
        for piece in pieces:
            row = rows[piece.row]
            job = self._running.pop(row) if piece.finish_reason else self._running[row]
            scores, job.scores_sent = row.scores[job.scores_sent :], len(row.scores)
            job.emit(Event(job, piece, scores))
