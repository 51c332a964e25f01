"""Runs this process's share of an evaluation, a record at a time."""

from __future__ import annotations

import functools
import logging
import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from importlib.metadata import version
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .. import __version__
from ..display.progress import Progress, unwatched
from ..document.limits import MAX_SOURCE_CHARS
from ..hf.api import patch_hf
from ..hf.loading import describe_run, describe_weights, load_stock_model, resolve_settings
from ..hf.text.chat_template import check_arguments, fix_date
from ..run_config import RunConfig
from ..storage.files import locked
from ..storage.run_folder import RunFolder, require_same_search, search_version
from ..storage.shard import Shard
from ..system.machine import describe_device, peak_memory, reset_peak_memory
from .plan import Assignment, Variant
from .predictors import Predictor

logger = logging.getLogger("inf_llm")

_DATE = date(2025, 1, 1)  # For chat templates that would write today's.


@dataclass
class Share:
    """What the runs of one process have in common. The model is loaded once, when it is first needed."""

    run: RunConfig
    tokenizer: PreTrainedTokenizerBase
    batch_size: int
    shard: Shard

    @functools.cached_property
    def model(self) -> PreTrainedModel:
        return load_stock_model(self.run)

    @functools.cached_property
    def weights(self) -> dict[str, str]:
        return describe_weights(self.run)


class Evaluation:
    """Making it claims the folder, so that a sweep is refused before any of its runs begins."""

    def __init__(
        self, folder: RunFolder, assignments: Sequence[Assignment], variant: Variant, share: Share, e_split: bool
    ) -> None:
        manifest, chars = folder.manifest(), variant.max_source_chars
        if manifest and chars is None and "max_source_chars" not in manifest["config"]:
            chars = MAX_SOURCE_CHARS  # As the run began.
        run = variant.run.resuming(manifest and manifest["config"])
        check_arguments(share.tokenizer, run.chat_template_kwargs)
        share.run = replace(share.run, dtype=run.dtype or share.run.dtype)
        self._folder, self._share = folder, share
        self._variant = Variant(run, variant.method, None if variant.method == "attention" else chars)
        self._assignments = [_as_begun(work, manifest) for work in assignments]
        self._config = describe_run(run, share.tokenizer) | {
            "method": variant.method,
            "max_source_chars": self._variant.max_source_chars,
            "e": e_split,
            "date": _DATE.isoformat(),
        }
        self._config |= search_version(manifest and manifest["config"], self._has_searched)
        if any(map(self._open_indices, self._assignments)):
            require_same_search(self._config, folder.path, "--out")
        folder.claim(self._config, {work.task.name: work.describe() for work in self._assignments})

    def execute(self, progress: Progress, on_line: Callable[[str, dict[str, Any]], None]) -> None:
        with locked(self._folder.path / f"rank-{self._share.shard.number}"):
            pending = self._pending()
            model = self._share.model if pending else None  # First, since it may download the weights.
            self._folder.claim(self._config | self._share.weights, {})
            if model is not None:
                self._predict(model, pending, progress, on_line)
            self.merge()

    def accompany(self) -> None:
        """Run this rank's part of the model, for the rank that writes."""
        if pending := self._pending():
            predictor = self._predictor()
            for work, indices in pending:
                list(predictor.predict(self._within_limit(work), [work.samples[i] for i in indices], unwatched))

    def merge(self) -> bool:
        """Returns whether the run is complete; if not, other processes are still at work."""
        return all([self._folder.merge(work.task.name, len(work.samples)) for work in self._assignments])

    def _has_searched(self) -> bool:
        settings, tasks = resolve_settings(self._variant.run), (self._folder.manifest() or {}).get("tasks", {})
        return any(
            self._variant.method != "attention"
            or not settings.fits(line.get("token_length", 0) + task.get("max_new_tokens", 0))
            for name, task in tasks.items()
            for line in self._folder.predictions(name).values()
        )

    def _pending(self) -> list[tuple[Assignment, list[int]]]:
        return [(work, indices) for work in self._assignments if (indices := self._open_indices(work))]

    def _predictor(self) -> Predictor:
        share = self._share
        patch_hf(share.model, tokenizer=share.tokenizer, **self._variant.run.settings)
        fix_date(share.tokenizer, _DATE)
        return Predictor(share.model, share.tokenizer, self._variant, share.batch_size)

    def _within_limit(self, work: Assignment) -> Assignment:
        max_len = self._variant.run.max_len
        if not max_len or work.task.max_new_tokens < max_len:
            return work
        logger.warning("%s: replies are limited to half of max_len=%d", work.task.name, max_len)
        return replace(work, task=replace(work.task, max_new_tokens=max_len // 2))

    def _open_indices(self, work: Assignment) -> list[int]:
        done, share = self._folder.predictions(work.task.name), self._share
        mine = share.shard.records(len(work.samples))
        return [i for i in mine if i not in done or done[i].get("error")]

    def _predict(
        self,
        model: PreTrainedModel,
        pending: list[tuple[Assignment, list[int]]],
        progress: Progress,
        on_line: Callable[[str, dict[str, Any]], None],
    ) -> None:
        share, predictor = self._share, self._predictor()
        process, start, seconds = self._describe_process(model), time.monotonic(), {}
        meter = _Meter(
            progress, [sum(len(work.samples[i].slots["context"]) + 1 for i in indices) for work, indices in pending]
        )
        reset_peak_memory()
        for work, indices in pending:
            journal, began = self._folder.journal(work.task.name, share.shard), time.monotonic()
            journal.repair()
            work = self._within_limit(work)
            for position, fields in predictor.predict(work, [work.samples[i] for i in indices], meter.update):
                index = indices[position]
                line = fields | work.samples[index].labels | {"index": index, "prompts": work.template_set}
                journal.append(line)
                seconds[work.task.name] = round(time.monotonic() - began, 2)
                times = {"seconds": round(time.monotonic() - start, 1), "task_seconds": seconds}
                self._folder.record_process(process | times | peak_memory())
                on_line(work.task.name, line)
            meter.next_task()

    def _describe_process(self, model: PreTrainedModel) -> dict[str, Any]:
        versions = {name: version(name) for name in ("torch", "transformers", "tokenizers")}
        return {
            "started": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "rank": self._share.shard.number,
            "world_size": self._share.shard.count,
            "tp_size": self._share.run.tp_size,
            "batch_size": self._share.batch_size,
            "chunk_size": self._variant.run.chunk_size,
            "settings": dict(self._variant.run.settings),
            "device": describe_device(model.device),
            "versions": {"inf_llm": __version__, "python": platform.python_version(), **versions},
        }


def _as_begun(work: Assignment, manifest: dict[str, Any] | None) -> Assignment:
    """A run that began with no quotes around kv_retrieval's key goes on without."""
    stored = manifest["tasks"].get(work.task.name, {}).get("template") if manifest else None
    return replace(work, template=stored) if stored == work.template.replace('"{key}"', "{key}") else work


class _Meter:
    """Progress in tokens over all tasks. Later tasks are not yet tokenized, so their size is estimated."""

    def __init__(self, progress: Progress, characters: list[int]) -> None:
        self._progress = progress
        self._characters = characters
        self._task = self._finished = self._current = 0

    def update(self, done: int, total: int) -> None:
        self._current, known = total, self._finished + total
        self._progress(
            self._finished + done, round(known * sum(self._characters) / sum(self._characters[: self._task + 1]))
        )

    def next_task(self) -> None:
        self._task += 1
        self._finished += self._current
