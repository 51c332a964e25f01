"""Many requests, in batches of similar length."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedTokenizerBase

from ..chat_format.reply_formats import ToolCall
from ..display.progress import Progress, unwatched, within
from ..hf.patching.runner import Runner
from ..settings.limits import CHUNK_SIZE
from ..sources.citations import Citation
from .context import Context
from .request import Piece, Request
from .running_batch import RunningBatch

_LOOKAHEAD = 8  # Batches' worth of prompts among which to look for similar lengths.


@dataclass(frozen=True)
class Outcome:
    text: str = ""
    finish_reason: str = "error"
    error: str | None = None
    sources: tuple[Citation, ...] = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tokens: int = 0

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> Outcome:
        return cls(
            text="".join(piece.text for piece in pieces),
            finish_reason=pieces[-1].finish_reason or "",
            error=pieces[-1].error,
            sources=pieces[-1].sources,
            reasoning="".join(piece.reasoning for piece in pieces),
            tool_calls=tuple(call for piece in pieces for call in piece.tool_calls),
            tokens=sum(piece.token is not None for piece in pieces),
        )


Outcomes = Iterator[tuple[int, Outcome]]  # Each with its request's number.


@dataclass(frozen=True)
class Bulk:
    runner: Runner
    tokenizer: PreTrainedTokenizerBase
    batch_size: int
    chunk_size: int = CHUNK_SIZE
    origin: Context | None = None  # The contexts of all requests go on from it.

    def run(self, requests: Sequence[Request | ValueError], progress: Progress = unwatched) -> Outcomes:
        """As each ends. A batch always has the earliest open request, so they end nearly in order.

        An error may stand in for a request that could not be made.
        """
        valid = {}
        for number, request in enumerate(requests):
            if isinstance(request, Request):
                valid[number] = request
            else:
                yield number, Outcome(error=str(request))
        lengths = {number: len(request.prompt) for number, request in valid.items()}
        total = sum(lengths.values())
        done = 0
        progress(done, total)
        for numbers in self._batches(lengths):
            own = {number: valid[number] for number in numbers}
            yield from self._run_with_retries(own, within(progress, done, total))
            done += sum(lengths[number] for number in numbers)

    def run_after(
        self, shared: Sequence[int], requests: Sequence[Request | ValueError], progress: Progress
    ) -> Outcomes:
        """As `run`, for prompts that start with the `shared` ids, or with a part of them. Those are read once."""
        if not shared:
            return self.run(requests, progress)
        batch = RunningBatch(self.runner, self.tokenizer, self.chunk_size)
        try:
            (row,) = batch.add([Request.to_read(shared, is_background=True)])
            list(batch.run(progress))
        except (ValueError, MemoryError, torch.OutOfMemoryError):
            return self.run(requests, progress)  # Then each fails for itself.
        text = row.context()
        rest = [each.after(text.start_for(each.prompt)) if isinstance(each, Request) else each for each in requests]
        return replace(self, origin=batch.origin).run(rest, within(progress, len(shared), len(shared)))

    def texts(self, requests: Sequence[Request], what: str, progress: Progress = unwatched) -> list[str]:
        """In order. A request that fails raises, as `what` and its number."""
        texts = {}
        for number, outcome in self.run(requests, progress):
            if outcome.error:
                raise ValueError(f"{what} {number}: {outcome.error}")
            texts[number] = outcome.text
        return [texts[number] for number in range(len(requests))]

    def _batches(self, lengths: Mapping[int, int]) -> Iterator[list[int]]:
        waiting = list(lengths)
        while waiting:
            nearby = waiting[: self.batch_size * _LOOKAHEAD]
            chosen = sorted(nearby, key=lambda number: abs(lengths[number] - lengths[waiting[0]]))[: self.batch_size]
            waiting[: len(nearby)] = [number for number in nearby if number not in chosen]
            yield chosen

    def _run_with_retries(self, requests: Mapping[int, Request], progress: Progress) -> Outcomes:
        """A batch that is refused or runs out of memory is tried a request at a time, and only the culprit fails."""
        left = dict(requests)
        try:
            for number, outcome in self._run_together(requests, progress):
                del left[number]
                yield number, outcome
        except (ValueError, MemoryError, torch.OutOfMemoryError) as error:
            if len(requests) == 1:
                yield next(iter(requests)), Outcome(error=str(error))
                return
        for number, request in left.items():
            yield from self._run_with_retries({number: request}, progress)

    def _run_together(self, requests: Mapping[int, Request], progress: Progress) -> Outcomes:
        numbers = list(requests)
        batch = RunningBatch(self.runner, self.tokenizer, self.chunk_size, self.origin)
        batch.add(list(requests.values()))
        pieces: defaultdict[int, list[Piece]] = defaultdict(list)
        for piece in batch.run(progress):
            pieces[piece.row].append(piece)
            if piece.finish_reason:
                yield numbers[piece.row], Outcome.of(pieces.pop(piece.row))
