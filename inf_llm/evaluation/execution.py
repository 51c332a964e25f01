"""Runs this process's share of an evaluation, a record at a time."""

from __future__ import annotations

import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .. import __version__
from ..config import PLACEMENT_SETTINGS
from ..generation.running_batch import Progress
from ..hf.loading import load_model, resolve_dtype, resolve_settings
from ..machine import describe_device, peak_memory
from ..run_config import RunConfig
from ..storage.files import locked
from ..storage.run_folder import RunFolder
from .plan import Assignment
from .predictors import Predictor


@dataclass(kw_only=True)
class Evaluation:
    folder: RunFolder
    assignments: Sequence[Assignment]
    run: RunConfig
    tokenizer: PreTrainedTokenizerBase
    method: str = "attention"
    e_split: bool = False
    batch_size: int = 1
    rank: int = 0
    world_size: int = 1

    def execute(self, progress: Progress, on_line: Callable[[str, dict[str, Any]], None]) -> bool:
        """Returns whether the run is complete; if not, other processes are still at work."""
        manifest = self.folder.manifest()
        if manifest and "reread" not in manifest["config"].get("attention", {}) and "reread" not in self.run.settings:
            self.run = replace(self.run, settings={**self.run.settings, "reread": 0})  # As the run began.
        with locked(self.folder.path / f"rank-{self.rank}"):
            self.folder.claim(self._config(), {work.task.name: work.describe() for work in self.assignments})
            pending = [(work, indices) for work in self.assignments if (indices := self._open_indices(work))]
            if pending:
                self._predict(pending, progress, on_line)
            merged = [self.folder.merge(work.task.name, len(work.samples)) for work in self.assignments]
        return all(merged)

    def _open_indices(self, work: Assignment) -> list[int]:
        done = self.folder.predictions(work.task.name)
        return [
            i for i in range(self.rank, len(work.samples), self.world_size) if i not in done or done[i].get("error")
        ]

    def _predict(
        self,
        pending: list[tuple[Assignment, list[int]]],
        progress: Progress,
        on_line: Callable[[str, dict[str, Any]], None],
    ) -> None:
        model = load_model(self.run, self.tokenizer)
        predictor = Predictor(model, self.tokenizer, self.run, self.batch_size, self.method)
        process, start = self._describe_process(model), time.monotonic()
        meter = _Meter(
            progress, [sum(len(work.samples[i].slots["context"]) + 1 for i in indices) for work, indices in pending]
        )
        for work, indices in pending:
            journal = self.folder.journal(work.task.name, self.rank, self.world_size)
            journal.repair()
            for position, fields in predictor.predict(work, [work.samples[i] for i in indices], meter.update):
                index = indices[position]
                line = fields | work.samples[index].labels | {"index": index, "prompts": work.template_set}
                journal.append(line)
                self.folder.record_process(process | {"seconds": round(time.monotonic() - start, 1)} | peak_memory())
                on_line(work.task.name, line)
            meter.next_task()

    def _config(self) -> dict[str, Any]:
        """All that decides the predictions. The batch size, the chunk size and the number of processes do not."""
        settings = asdict(resolve_settings(self.run))
        return {
            "model": self.run.path,
            "tokenizer": self.run.tokenizer_path or self.run.path,
            "chat_template": self.tokenizer.chat_template,
            "dtype": resolve_dtype(self.run),
            "attention": {name: value for name, value in settings.items() if name not in PLACEMENT_SETTINGS},
            "max_len": self.run.max_len,
            "truncation": self.run.truncation,
            "method": self.method,
            "e": self.e_split,
        }

    def _describe_process(self, model: PreTrainedModel) -> dict[str, Any]:
        versions = {name: version(name) for name in ("torch", "transformers", "tokenizers")}
        return {
            "started": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "rank": self.rank,
            "world_size": self.world_size,
            "batch_size": self.batch_size,
            "chunk_size": self.run.chunk_size,
            "settings": dict(self.run.settings),
            "device": describe_device(model.device),
            "versions": {"inf_llm": __version__, "python": platform.python_version(), **versions},
        }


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
