"""A run of `inf-llm generate`: one process's share of a file of records."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ...chat_format.prompts import end_token_ids
from ...display.progress import Progress, unwatched
from ...generation.bulk import Bulk
from ...generation.request import Request
from ...hf.patching.runner import Runner
from ...pieces.store import PieceStore
from ...run_config import RunConfig
from ...storage.json_files import Json, Record
from ..loading.models import describe_run, describe_weights, load_configs, load_model, load_tokenizer
from ..runs.generation_output import GenerationOutput
from .record_options import RecordOptions, has_options
from .records import answers, output_line, requests_for


class FileRun:
    """Making it checks that what the output already holds belongs to this run. That loads no weights."""

    def __init__(
        self,
        records: Sequence[Record],
        output: GenerationOutput,
        run: RunConfig,
        options: RecordOptions,
        pieces: PieceStore,
    ) -> None:
        self.done = output.lines()
        self.pending = output.pending(len(records))
        for index, line in self.done.items():
            if not (0 <= index < len(records) and answers(line, records[index])):
                raise ValueError(
                    f"record {index + 1} of {output.path} does not answer this input; "
                    "remove it or choose another --output"
                )
        stored = output.settings()
        self._records = records
        self._output = output
        self._options = options
        self._pieces = pieces
        self._run = run.resuming(stored)
        self._tokenizer = load_tokenizer(self._run)
        self._end_tokens = end_token_ids(load_configs(self._run), self._tokenizer)
        self._requests = self._requests_for(self.pending)
        self._settings = describe_run(self._run, self._tokenizer) | vars(options)
        self._settings["own_options"] = any(map(has_options, records))
        self._settings["search"] = stored.method_version(self._settings, self._longest_row)
        if self.pending:
            stored.require_same_method(self._settings)
        stored.require_same(self._settings)

    def execute(self, batch_size: int, progress: Progress) -> Iterator[Json]:
        """Writes the pending records' lines in order, and yields each."""
        self._output.claim(self._settings)
        bulk = self._bulk(batch_size) if self.pending else None  # First, since it may download the weights.
        self._output.claim(self._settings | describe_weights(self._run))
        if bulk is None:
            return
        early: dict[int, Json] = {}
        written = 0
        for position, outcome in bulk.run(self._requests, progress):
            early[position] = output_line(self._records[self.pending[position]], outcome)
            while written in early:
                line = early.pop(written)
                self._output.add(self.pending[written], line)
                written += 1
                yield line

    def accompany(self, batch_size: int) -> None:
        """Run this rank's part of the model, for the rank that writes."""
        if self.pending:
            list(self._bulk(batch_size).run(self._requests, unwatched))

    def _bulk(self, batch_size: int) -> Bulk:
        runner = Runner(load_model(self._run, self._tokenizer, self._pieces))
        return Bulk(runner, self._tokenizer, batch_size, self._run.chunk_size)

    def _requests_for(self, indices: Iterable[int]) -> list[Request | ValueError]:
        return requests_for(
            {i: self._records[i] for i in indices}, self._tokenizer, self._run, self._options, self._end_tokens
        )

    def _longest_row(self) -> int:
        requests = [request for request in self._requests_for(self.done) if isinstance(request, Request)]
        return max((len(request.prompt) + request.max_new_tokens for request in requests), default=0)
