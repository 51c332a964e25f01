"""Many prompts, in batches of similar length."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch

from ..hf.runner import Runner
from .context import Context
from .detokenizer import Detokenizer
from .prompts import end_token_ids
from .row import Request
from .running_batch import Progress, RunningBatch

_LOOKAHEAD = 8  # Batches' worth of prompts among which to look for similar lengths.


@dataclass
class Job:
    """A prompt, or the `problem` that keeps it from being one."""

    ids: Sequence[int] = ()
    max_new_tokens: int = 0
    stop: Sequence[str] = ()
    stop_tokens: Collection[int] = ()
    min_new_tokens: int = 0
    is_continuation: bool = False  # The reply continues the prompt's text, and so keeps a leading space.
    problem: str | None = None

    def __post_init__(self) -> None:
        self.ids = array("i", self.ids)  # A benchmark has tens of millions.


@dataclass(frozen=True)
class Outcome:
    text: str = ""
    finish_reason: str = "error"
    error: str | None = None


def run_jobs(
    runner: Runner, tokenizer: object, jobs: Sequence[Job], batch_size: int, chunk_size: int, progress: Progress
) -> Iterator[tuple[int, Outcome]]:
    """(index, outcome) as each job ends. A batch always has the earliest open job, so they end nearly in order.

    A batch that is refused or runs out of memory is tried again a job at a time, and only the culprit fails.
    """
    end_tokens = end_token_ids(runner.model, tokenizer)
    total, done = sum(len(job.ids) for job in jobs), 0

    def run_batch(indices: list[int]) -> Iterator[tuple[int, Outcome]]:
        batch, context = RunningBatch(runner, chunk_size), Context(runner.new_row())
        batch.add(
            [
                Request(
                    context=context,
                    prompt=job.ids,
                    max_new_tokens=job.max_new_tokens,
                    min_new_tokens=job.min_new_tokens,
                    end_tokens=end_tokens.union(job.stop_tokens),
                    detokenizer=Detokenizer(tokenizer, job.ids if job.is_continuation else (), job.stop),
                )
                for job in (jobs[i] for i in indices)
            ]
        )
        texts: defaultdict[int, str] = defaultdict(str)
        for piece in batch.run(lambda read, _: progress(done + read, total)):
            texts[piece.row] += piece.text
            if piece.finish_reason:
                yield indices[piece.row], Outcome(texts[piece.row], piece.finish_reason)

    def run_with_retries(indices: list[int]) -> Iterator[tuple[int, Outcome]]:
        left = list(indices)
        try:
            for index, outcome in run_batch(indices):
                left.remove(index)
                yield index, outcome
        except (ValueError, MemoryError, torch.OutOfMemoryError) as error:
            if len(indices) == 1:
                yield left.pop(), Outcome(error=str(error))
        for index in left:
            yield from run_with_retries([index])

    yield from ((i, Outcome(error=job.problem)) for i, job in enumerate(jobs) if job.problem)
    progress(0, total)
    waiting = [i for i, job in enumerate(jobs) if not job.problem]
    while waiting:
        nearby = waiting[: batch_size * _LOOKAHEAD]
        chosen = sorted(nearby, key=lambda i: abs(len(jobs[i].ids) - len(jobs[waiting[0]].ids)))[:batch_size]
        waiting[: len(nearby)] = [i for i in nearby if i not in chosen]
        yield from run_with_retries(chosen)
        done += sum(len(jobs[i].ids) for i in chosen)
