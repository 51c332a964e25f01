"""The one generation loop. Rows join and leave between steps."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import count

import torch
from transformers import PreTrainedTokenizerBase

from ..attention.scheduler import Chunk, Pass
from ..cache.footprint import GiveUp
from ..chat_format.prompts import end_token_ids
from ..display.progress import Progress
from ..hf.patching.graphs import Graphs
from ..hf.patching.runner import Runner
from ..rows.driver import Backlog, advance, pass_of
from ..rows.memory import require_room_for, require_room_to_grow
from ..settings.checks import require_count
from ..settings.limits import CHUNK_SIZE
from .context import Context
from .request import Piece, Request
from .row import Row


class RunningBatch:
    """A step either reads or decodes. After it, the rows that have read everything pick a token.

    Its rows share the store of `origin`, from which a request with no context of its own starts.
    """

    def __init__(
        self,
        runner: Runner,
        tokenizer: PreTrainedTokenizerBase,
        chunk_size: int = CHUNK_SIZE,
        origin: Context | None = None,
    ) -> None:
        require_count("chunk_size", chunk_size, 1)
        self.rows: list[Row] = []
        self.origin = Context(runner.new_row()) if origin is None else origin
        self.origin.history.store.require_made_by(id(runner.decoder), runner.config)
        self.runner = runner
        self._tokenizer = tokenizer
        self._chunk_size = chunk_size
        self._numbers = count()
        self._graphs = Graphs(runner.model)

    def add(self, requests: Sequence[Request]) -> list[Row]:
        """Admit all of the requests, or raise and admit none."""
        rows = []
        for request in requests:
            check_ids([*request.prompt, *request.scored, *request.stop_tokens], self.runner.vocab_size)
            context = self.origin if request.context is None else request.context
            rows.append(
                Row(next(self._numbers), request, context, self._chunk_size, self.runner.finder, self.runner.reuse)
            )
            if request.max_new_tokens:
                rows[-1].prepare_reply(self._tokenizer, self._end_tokens)
        unread = [range(row.backlog.horizon - row.unread, row.backlog.horizon) for row in self.rows + rows]
        empty = self.origin.history
        require_room_for(empty.store, empty.ways, unread, give_up=self._give_up)
        self.rows += rows
        return rows

    def remove(self, rows: Collection[Row]) -> None:
        """Before they have finished."""
        self.rows = [row for row in self.rows if row not in rows]

    def read(self, rows: Sequence[Row] | None = None) -> list[Piece]:
        """One pass over the prompts that are still to be read: of these `rows`, or of all."""
        rows = self.rows if rows is None else rows
        advance([row.backlog for row in rows if row.unread], self._chunk_size, self._forward)
        return self._pick(rows)

    def decode(self, rows: Sequence[Row] | None = None) -> list[Piece]:
        """One token for each that is replying."""
        rows = self.rows if rows is None else rows
        replying = [row.backlog for row in rows if row.reply]
        empty = self.origin.history
        require_room_to_grow(empty.store, empty.ways, [backlog.horizon for backlog in replying], self._give_up)
        while due := [backlog for backlog in replying if not _is_at_its_token(backlog)]:
            advance(due, self._chunk_size, self._forward)
        if replying:
            self._forward(replying, pass_of(replying), self._graphs)
        return self._pick(rows)

    def run(self, progress: Progress | None = None) -> Iterator[Piece]:
        """Step until no row is left. All prompts are read first, so that the rows decode together."""
        total = self._unread
        while self.rows:
            if not self._unread:
                yield from self.decode()
                continue
            pieces = self.read()
            if progress:
                progress(total - self._unread, total)
            yield from pieces

    @property
    def _give_up(self) -> GiveUp | None:
        return self.runner.reuse.store.room.give_up if self.runner.reuse else None

    @property
    def _unread(self) -> int:
        return sum(row.unread for row in self.rows)

    def _pick(self, rows: Sequence[Row]) -> list[Piece]:
        """Finished rows leave the batch. The picked ids of all rows come to the host in one copy."""
        ready = [row for row in rows if not row.backlog.unread]
        picks = [row.pick() for row in ready if row.request.max_new_tokens]
        # Each rank samples from a random stream of its own.
        tokens = iter(self.runner.ranks.first(torch.stack(picks)).tolist() if picks else ())
        pieces = [row.accept(next(tokens) if row.request.max_new_tokens else None) for row in ready]
        self.rows = [row for row in self.rows if not row.finish_reason]
        return pieces

    @functools.cached_property
    def _end_tokens(self) -> frozenset[int]:
        return end_token_ids(self.runner.model, self._tokenizer)

    def _forward(self, backlogs: Sequence[Backlog], work: Pass, graphs: Graphs | None = None) -> None:
        if work.is_for_keys:
            self.runner.write_keys(work)
            return
        by_backlog = {row.backlog: row for row in self.rows}
        rows = [by_backlog[backlog] for backlog in backlogs]
        tokens, keep = zip(*map(Row.input_for, rows, work.chunks), strict=True)
        logits = self.runner.logits(work, tokens, keep, graphs).split(list(keep))
        for row, chunk, own in zip(rows, work.chunks, logits, strict=True):
            row.advance(chunk, own)


def _is_at_its_token(backlog: Backlog) -> bool:
    """False while a row that is replying has a new view to read first."""
    chunk = backlog.peek()
    return isinstance(chunk, Chunk) and bool(chunk.given)


def check_ids(ids: Iterable[int], vocab_size: int) -> list[int]:
    """The ids as a list of ints."""
    try:
        checked = list(map(operator.index, ids))
    except TypeError as error:
        raise ValueError(f"token ids must be a list of whole numbers for each row: {error}") from error
    if checked and not 0 <= min(checked) <= max(checked) < vocab_size:
        culprit = min(checked) if min(checked) < 0 else max(checked)
        raise ValueError(f"token id {culprit} is outside the model's vocabulary of {vocab_size}")
    return checked
