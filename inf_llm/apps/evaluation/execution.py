"""Runs this process's share of an evaluation, a record at a time."""

from __future__ import annotations

import functools
import logging
import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ... import __version__
from ...display.progress import Progress, unwatched
from ...hf.text.chat_template import check_arguments
from ...pieces.store import PieceStore
from ...run_config import RunConfig
from ...storage.files import locked
from ...storage.json_files import Json
from ...system.machine import describe_device, peak_memory, reset_peak_memory
from ..loading.models import describe_run, describe_weights, load_stock_model, patch_for
from ..runs.run_folder import RunFolder
from ..runs.shard import Shard
from .opening import recipe_of
from .plan import Arm, Assignment
from .predictors import DATE, Predictor
from .samples import Sample

logger = logging.getLogger("inf_llm")


@dataclass
class Worker:
    """What the runs of one process have in common. The model is loaded once, when it is first needed."""

    run: RunConfig
    tokenizer: PreTrainedTokenizerBase
    batch_size: int
    shard: Shard
    pieces: PieceStore

    @functools.cached_property
    def model(self) -> PreTrainedModel:
        return load_stock_model(self.run)

    @functools.cached_property
    def weights(self) -> dict[str, str]:
        return describe_weights(self.run)


class _Pending(NamedTuple):
    """The `samples` of a task that are still to be predicted, and their records' numbers."""

    work: Assignment
    indices: Sequence[int]
    samples: Sequence[Sample]


class Evaluation:
    """Making it claims the folder, so that a study is refused before any of its runs begins."""

    def __init__(self, path: Path, assignments: Sequence[Assignment], arm: Arm, worker: Worker) -> None:
        self._folder = RunFolder(path, worker.shard)
        self._worker = worker
        self._assignments = [_as_begun(work, self._folder.tasks()) for work in assignments]
        stored = self._folder.settings()
        run = arm.run.resuming(stored)
        check_arguments(worker.tokenizer, run.chat_template_kwargs)
        worker.run = replace(worker.run, dtype=run.dtype or worker.run.dtype)
        source_chars = None if arm.method == "attention" else arm.max_source_chars or stored.default_source_chars
        self._arm = Arm(run, arm.method, source_chars)
        self._settings = describe_run(run, worker.tokenizer) | {
            "method": arm.method,
            "max_source_chars": source_chars,
            "e": any(work.e_split for work in assignments),
            "date": DATE.isoformat(),
        }
        self._settings["search"] = stored.method_version(self._settings, self._longest_row)
        if self._pending():
            stored.require_same_method(self._settings)
        self._folder.claim(self._settings, {work.task.name: work.describe() for work in self._assignments})

    def execute(self, progress: Progress, on_line: Callable[[str, Json], None]) -> None:
        with locked(self._folder.path / f"rank-{self._worker.shard.number}"):
            pending = self._pending()
            predictor = self._predictor() if pending else None  # First, since it may download the weights.
            self._folder.claim(self._settings | self._worker.weights, {})
            if predictor:
                self._predict(predictor, pending, progress, on_line)
            self.merge()

    def accompany(self) -> None:
        """Run this rank's part of the model, for the rank that writes."""
        if pending := self._pending():
            predictor = self._predictor()
            for work, _, samples in pending:
                list(predictor.predict(self._within_limit(work), samples, unwatched))

    def merge(self) -> bool:
        """Returns whether the run is complete; if not, other processes are still at work."""
        merged = [self._folder.predictions(work.task.name).merge(len(work.samples)) for work in self._assignments]
        return all(merged)

    def _longest_row(self) -> int:
        """Of the records that are done, with the longest reply that it may have had."""
        lengths = (
            line.get("token_length", line.get("length", 0)) + task.get("max_new_tokens", 0)
            for name, task in self._folder.tasks().items()
            for line in self._folder.predictions(name).lines().values()
        )
        return max(lengths, default=0)

    def _pending(self) -> list[_Pending]:
        pending = []
        for work in self._assignments:
            if indices := self._folder.predictions(work.task.name).pending(len(work.samples)):
                pending.append(_Pending(work, indices, [work.samples[i] for i in indices]))
        return pending

    def _predictor(self) -> Predictor:
        worker = self._worker
        patch_for(self._arm.run, worker.model, worker.tokenizer, worker.pieces)
        return Predictor(worker.model, worker.tokenizer, self._arm, worker.batch_size)

    def _within_limit(self, work: Assignment) -> Assignment:
        max_len = self._arm.run.max_len
        if not max_len or work.task.max_new_tokens < max_len:
            return work
        logger.warning("%s: replies are limited to half of max_len=%d", work.task.name, max_len)
        return replace(work, task=replace(work.task, max_new_tokens=max_len // 2))

    def _predict(
        self, predictor: Predictor, pending: list[_Pending], progress: Progress, on_line: Callable[[str, Json], None]
    ) -> None:
        process = self._describe_process()
        meter = _Meter(progress, [sum(len(each.slots["context"]) + 1 for each in task.samples) for task in pending])
        reset_peak_memory()
        started = time.monotonic()
        for work, indices, samples in pending:
            name = work.task.name
            predictions = self._folder.predictions(name)
            predictions.repair()
            task_started = time.monotonic()
            for position, fields in predictor.predict(self._within_limit(work), samples, meter.update):
                line = samples[position].line(fields, work.task) | {
                    "index": indices[position],
                    "prompts": work.template_set,
                }
                predictions.add(indices[position], line)
                process["task_seconds"][name] = round(time.monotonic() - task_started, 2)
                process["seconds"] = round(time.monotonic() - started, 1)
                self._folder.record_process(process | peak_memory())
                on_line(name, line)
            meter.next_task()

    def _describe_process(self) -> Json:
        worker = self._worker
        versions = {name: version(name) for name in ("torch", "transformers", "tokenizers")}
        return {
            "started": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "rank": worker.shard.number,
            "world_size": worker.shard.count,
            "tp_size": worker.run.tp_size,
            "batch_size": worker.batch_size,
            "chunk_size": self._arm.run.chunk_size,
            "settings": dict(self._arm.run.settings),
            "device": describe_device(worker.model.device),
            "versions": {"inf_llm": __version__, "python": platform.python_version(), **versions},
            "task_seconds": {},
            "recipe": recipe_of(self._arm, self._assignments),
        }


def _as_begun(work: Assignment, stored_tasks: Json) -> Assignment:
    """A run that began with no quotes around kv_retrieval's key goes on without."""
    stored = stored_tasks.get(work.task.name, {}).get("template")
    return replace(work, template=stored) if stored == work.template.replace('"{key}"', "{key}") else work


class _Meter:
    """Progress in tokens over all tasks. Later tasks are not yet tokenized, so their size is estimated."""

    def __init__(self, progress: Progress, characters: list[int]) -> None:
        self._progress = progress
        self._characters = characters
        self._task = 0
        self._earlier_tokens = 0
        self._current_tokens = 0

    def update(self, done: int, total: int) -> None:
        self._current_tokens = total
        share_known = sum(self._characters[: self._task + 1]) / sum(self._characters)
        self._progress(self._earlier_tokens + done, round((self._earlier_tokens + total) / share_known))

    def next_task(self) -> None:
        self._task += 1
        self._earlier_tokens += self._current_tokens
