"""The worker that owns the model. Jobs join and leave its batch between steps."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from transformers import PreTrainedTokenizerBase

from ...chat_format.prompts import common_start
from ...generation.context import Context
from ...generation.request import Piece, Request, TokenScore
from ...generation.row import Row
from ...generation.running_batch import RunningBatch
from ...hf.model.anatomy import probe_ids
from ...hf.patching.runner import Runner
from ...pieces.store import PieceStore
from ...sources.attribution import cite_exactly
from ...system.machine import release_freed_memory
from .callers import Caller
from .errors import ApiError
from .recall import Recall

logger = logging.getLogger("inf_llm")

_OTHERS_SHARE = 2  # Seconds of decoding for each that goes to reading, or to one client's grammar.
_STALLED_SECONDS = 600


@dataclass(frozen=True)
class Limits:
    batch_size: int
    max_queue: int
    max_tokens: int
    max_body_bytes: int
    prefix_cache_bytes: int
    stored_response_bytes: int = 2**26  # For each key.

    @property
    def max_request_tokens(self) -> int:
        """Of all prompts of a request. It also bounds the values in a body."""
        return self.max_tokens + 2**19


@dataclass(frozen=True)
class Event:
    """A piece of one job's reply, with the scores that came since its last."""

    job: Job
    piece: Piece
    scores: Sequence[TokenScore]


@dataclass(eq=False)
class _Client:
    """The jobs of one request. While it rests, the others decode without it."""

    rests_until: float = 0.0


@dataclass(eq=False)
class Job:
    """`request` has the whole prompt; the engine finds the context. `emit` is called on the worker's thread.

    The prefix cache had its `cached_tokens`. With those from the store of pieces, `reused_tokens` were not read. Its
    `caller` can learn only of what it has sent before itself: `own_tokens` at the start, and `own_piece_tokens`.
    """

    index: int
    request: Request
    emit: Callable[[Event | ApiError], object]
    caller: Caller = field(default_factory=Caller)
    is_cancelled: bool = False
    is_read: bool = False
    cached_tokens: int = 0
    reused_tokens: int = 0
    own_tokens: int = 0
    own_piece_tokens: int = 0
    scores_sent: int = 0
    said: list[str] = field(default_factory=list)  # Kept only if it wants sources.
    client: _Client = field(default_factory=_Client)
    body: Context | None = None  # For the prefix cache, once the row has proved sound.
    waits_for: Row | None = None
    is_suspect: bool = False  # It has failed once, perhaps for another's fault, and is now read alone.


class Engine:
    def __init__(
        self,
        runner: Runner,
        tokenizer: PreTrainedTokenizerBase,
        limits: Limits,
        chunk_size: int,
        pieces: PieceStore | None = None,
    ) -> None:
        self.runner = runner
        self.limits = limits
        self._tokenizer = tokenizer
        self._chunk_size = chunk_size
        self._waiting: list[Job] = []
        self._running: dict[Row, Job] = {}
        self._changed = threading.Condition()
        self._is_stopping = self._is_draining = False
        self._decoding_credit = 0.0
        self._step_began: float | None = None
        self._batch = RunningBatch(runner, tokenizer, chunk_size)
        self.recall = Recall(runner, self._batch.origin, limits.prefix_cache_bytes, pieces)
        self.prefixes = self.recall.prefixes
        self._is_sound = self._model_works()
        self._thread = threading.Thread(target=self._work, name="inf_llm engine", daemon=True)
        self._thread.start()

    @property
    def load(self) -> dict[str, int]:
        return {"running": len(self._running), "waiting": len(self._waiting)}

    @property
    def status(self) -> str:
        began = self._step_began
        if self._is_draining:
            return "draining"
        if not (self._is_sound and self._thread.is_alive()):
            return "failing"
        return "stalled" if began and time.monotonic() - began > _STALLED_SECONDS else "ok"

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            if self._is_draining or not self._thread.is_alive():
                raise ApiError(503, "the server is shutting down")
            if len(self._waiting) + len(jobs) > self.limits.max_queue:
                raise ApiError(429, f"the queue of {self.limits.max_queue} is full; try again later")
            for job in jobs:
                job.client = jobs[0].client
            self._waiting += jobs
            self._changed.notify()

    def drain(self, seconds: float) -> None:
        """Take no more jobs, and end with an error those that need longer than this."""

        def give_up() -> None:
            for job in [*self._waiting, *self._running.copy().values()]:
                job.emit(ApiError(503, "the server shut down before the reply was complete"))

        self._is_draining = True
        timer = threading.Timer(seconds, give_up)
        timer.daemon = True
        timer.start()

    def stop(self) -> None:
        with self._changed:
            self._is_stopping = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._step_began = None
                self._changed.wait_for(lambda: self._is_stopping or self._waiting or self._running)
                if self._is_stopping:
                    return
                self._waiting = [job for job in self._waiting if not job.is_cancelled]
            self._let_go([row for row, job in self._running.items() if job.is_cancelled])
            self._step_began = time.monotonic()
            self._step(self._admit(list(self._waiting)))
            if not (self._running or self._waiting):
                release_freed_memory()

    def _let_go(self, rows: Sequence[Row]) -> None:
        """A client that gave up on a long prompt is likely to send it again."""
        for row in rows:
            if row.unread and self.limits.prefix_cache_bytes:
                self.prefixes.add(row.read_so_far(), self._running[row].caller)
            del self._running[row]
        self._batch.remove(rows)

    def _admit(self, waiting: list[Job]) -> list[Row]:
        """The rows for the next step. Beside another request, one gets half of the batch, and its other rows pause."""
        size = self.limits.batch_size
        clients = {job.client for job in (*waiting, *self._running.values())}
        most_of_one = size if len(clients) == 1 else max(size // 2, 1)
        admitted: list[Row] = []
        counts: Counter[_Client] = Counter()
        for running, job in [*self._running.items(), *((None, job) for job in waiting)]:
            has_room = len(admitted) < size and counts[job.client] < most_of_one
            if has_room and (row := running or self._start(job)):
                counts[job.client] += 1
                admitted.append(row)
        awake = [row for row in admitted if self._running[row].client.rests_until <= time.monotonic()]
        return awake or admitted

    def _start(self, job: Job) -> Row | None:
        if not (job.waits_for in self._running and job.waits_for.unread):
            job.waits_for = self._reader_of(job)
        if job.waits_for:
            return None
        try:
            context, job.own_tokens = self.prefixes.find(job.request.prompt, job.caller)
            job.cached_tokens = len(context)
            keep = (lambda body: setattr(job, "body", body)) if self.limits.prefix_cache_bytes else None
            (row,) = self._batch.add([replace(job.request.after(context), on_body=keep, realm=job.caller.realm)])
            self._running[row] = job
            return row
        except Exception as error:  # Whatever one request raises, the worker goes on.
            job.emit(ApiError(400 if isinstance(error, ValueError | MemoryError) else 500, str(error)))
            return None
        finally:
            with self._changed:
                self._waiting.remove(job)

    def _reader_of(self, waiting: Job) -> Row | None:
        """A row that is reading mostly what this job shares with it. Waiting for that is cheaper."""
        if not self.limits.prefix_cache_bytes:
            return None
        for row, job in self._running.items():
            if row.unread and job.caller.realm == waiting.caller.realm:
                shared = common_start(job.request.prompt, waiting.request.prompt) - job.cached_tokens
                if shared > max(self._chunk_size, row.unread / 2):
                    return row
        return None

    def _step(self, admitted: list[Row]) -> None:
        """While there is both, reading gets a third of the time. A request's first prompt, if short, does not wait."""
        reading = [row for row in admitted if row.unread]
        replying = [row for row in admitted if not row.unread]
        urgent = [row for row in reading if row.unread < self._chunk_size and not self._running[row].index]
        read = bool(reading) and (not replying or self._decoding_credit <= 0 or bool(urgent))
        suspects = [row for row in reading if self._running[row].is_suspect]
        rows = (suspects[:1] or urgent or reading) if read else replying
        start = time.monotonic()
        try:
            pieces = self._batch.read(rows) if read else self._batch.decode(rows)
        except Exception as error:  # These rows are in an unknown state, but the others go on.
            logger.exception("a step failed: %r", error)
            self._recover(rows, may_retry=read and len(rows) > 1, error=error)
            return
        seconds = time.monotonic() - start
        if read and replying:
            self._decoding_credit = max(self._decoding_credit, 0) + _OTHERS_SHARE * seconds
        else:
            self._decoding_credit -= seconds
        by_number = {row.number: row for row in rows}
        for piece in pieces:
            self._deliver(by_number[piece.row], piece)

    def _deliver(self, row: Row, piece: Piece) -> None:
        job = self._running[row]
        picker = row.request.picker
        if piece.finish_reason:
            del self._running[row]
        if piece.error and job.cached_tokens and not (row.reply or job.is_suspect):
            self.prefixes.clear()  # Another's prompt may have spoilt the prefix without failing itself.
            self._try_again(job)
            return
        if piece.error:
            self._is_sound = self._model_works()
            job.emit(ApiError(400 if getattr(picker, "error", None) else 500, piece.error))
            return
        self._note_the_prompt(job, row)
        self._is_sound = True
        if seconds := getattr(picker, "excess_seconds", 0):
            job.client.rests_until = max(job.client.rests_until, time.monotonic()) + _OTHERS_SHARE * seconds
        scores = row.scores[job.scores_sent :]
        job.scores_sent = len(row.scores)
        job.emit(
            self._with_sources(Event(job, piece, scores), row) if job.request.given != () else Event(job, piece, scores)
        )

    def _note_the_prompt(self, job: Job, row: Row) -> None:
        """Once, when its row has proved sound."""
        if job.is_read:
            return
        job.is_read = True
        job.reused_tokens = job.cached_tokens + row.history.body.tokens_reused
        job.own_piece_tokens = self.recall.note_read(job.request.prompt, job.caller, job.own_tokens)
        if job.body is not None:
            self.prefixes.add(job.body, job.caller)
        job.body = None

    def _with_sources(self, event: Event, row: Row) -> Event | ApiError:
        """A row that was read exactly has none of its own, so its reply's attention is measured at its end."""
        job, piece = event.job, event.piece
        job.said.append(piece.text)
        if not (piece.finish_reason and row.reply and row.history.way.is_exact):
            return event
        try:
            sources = cite_exactly(self.runner, self._tokenizer, row.exchange(), job.request.given, "".join(job.said))
        except Exception as error:  # Whatever one request raises, the worker goes on.
            logger.exception("finding sources failed: %r", error)
            return ApiError(500, f"finding the sources failed: {type(error).__name__}")
        return replace(event, piece=replace(piece, sources=sources))

    def _recover(self, rows: Sequence[Row], may_retry: bool, error: Exception) -> None:
        cause = str(error) if isinstance(error, MemoryError) else type(error).__name__
        self._is_sound = self._model_works()
        self._batch.remove(rows)
        for job in map(self._running.pop, rows):
            if job.is_suspect or not may_retry:
                job.emit(ApiError(500, f"the model failed: {cause}"))
            else:
                self._try_again(job)

    def _try_again(self, job: Job) -> None:
        job.is_suspect = True
        with self._changed:
            self._waiting.insert(0, job)

    def _model_works(self) -> bool:
        """One prompt's failure says little about the next, so we try one of our own."""
        try:
            logits = self.runner.try_out(probe_ids(self.runner.decoder, 2)[0].tolist())
        except Exception:
            return False
        return bool(logits.max().isfinite())
