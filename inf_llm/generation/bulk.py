"""Many requests, in batches of similar length."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedTokenizerBase

from ..display.progress import Progress
from ..hf.patching.runner import Runner
from .citations import Citation
from .reply_formats import ToolCall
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

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> Outcome:
        last, calls = pieces[-1], tuple(call for piece in pieces for call in piece.tool_calls)
        text, reasoning = "".join(piece.text for piece in pieces), "".join(piece.reasoning for piece in pieces)
        return cls(text, last.finish_reason or "", last.error, last.sources, reasoning, calls)


def run_requests(
    runner: Runner,
    tokenizer: PreTrainedTokenizerBase,
    requests: Sequence[Request | ValueError],
    batch_size: int,
    chunk_size: int,
    progress: Progress,
) -> Iterator[tuple[int, Outcome]]:
    """(index, outcome) as each ends. A batch always has the earliest open request, so they end nearly in order.

    An error may stand in for a request that could not be made. A batch that is refused or runs out of memory is
    tried again a request at a time, and only the culprit fails.
    """
    valid = {i: request for i, request in enumerate(requests) if isinstance(request, Request)}
    lengths = {i: len(request.prompt) for i, request in valid.items()}
    total, done = sum(lengths.values()), 0

    def run_batch(indices: list[int]) -> Iterator[tuple[int, Outcome]]:
        batch = RunningBatch(runner, tokenizer, chunk_size)
        batch.add([valid[i] for i in indices])
        pieces: defaultdict[int, list[Piece]] = defaultdict(list)
        for piece in batch.run(lambda read, _: progress(done + read, total)):
            pieces[piece.row].append(piece)
            if piece.finish_reason:
                yield indices[piece.row], Outcome.of(pieces.pop(piece.row))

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

    yield from ((i, Outcome(error=str(error))) for i, error in enumerate(requests) if i not in valid)
    progress(0, total)
    waiting = list(valid)
    while waiting:
        nearby = waiting[: batch_size * _LOOKAHEAD]
        chosen = sorted(nearby, key=lambda i: abs(lengths[i] - lengths[waiting[0]]))[:batch_size]
        waiting[: len(nearby)] = [i for i in nearby if i not in chosen]
        yield from run_with_retries(chosen)
        done += sum(lengths[i] for i in chosen)
