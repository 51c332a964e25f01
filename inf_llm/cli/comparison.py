"""Runs the arms of `inf-llm eval` and `inf-llm study`, and prints their scores."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..apps.evaluation.grading import Graded, grade, write_result
from ..apps.evaluation.plan import Arm, Assignment, Choices, assign, choose_tasks
from ..apps.runs.shard import Shard
from ..display.progress import ProgressBar
from ..run_config import RunConfig
from ..storage.json_files import Json
from .terminal import note

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from ..pieces.store import PieceStore

_SHARED = ("path", "tokenizer_path", "dtype", "quantization", "device", "tp_size", "chat_template", "trust_remote_code")

Results = dict[str, dict[str, Graded]]


@dataclass
class Comparison:
    """Each arm runs in the folder of its name, within `out`. A lone arm may be named ""."""

    out: Path
    arms: Mapping[str, Arm]
    choices: Sequence[Choices]
    batch_size: int
    is_verbose: bool = False

    def __post_init__(self) -> None:
        for name in _SHARED:
            if len({getattr(arm.run, name) for arm in self.arms.values()}) > 1:
                raise ValueError(f"the runs share one model, so model.{name} must be the same in all")
        if all(arm.method == "attention" and arm.max_source_chars for arm in self.arms.values()):
            raise ValueError("--max-source-chars needs the method document or bm25")

    @property
    def loading(self) -> RunConfig:
        return next(iter(self.arms.values())).run

    def run(self, shard: Shard, make_store: Callable[[], PieceStore]) -> Results | None:
        """None if other processes are still at work."""
        assignments = self._assignments()

        from ..apps.evaluation.execution import Evaluation, Worker
        from ..hf.text.chat_template import require_chat_template

        if any(work.task.chat for work in assignments):
            require_chat_template(self._tokenizer)
        worker = Worker(self.loading, self._tokenizer, self.batch_size, shard, make_store())
        runs = {name: Evaluation(self.out / name, assignments, arm, worker) for name, arm in self.arms.items()}
        if not shard.writes:
            for evaluation in runs.values():
                evaluation.accompany()
            return None
        for name, evaluation in runs.items():
            title = name or (f"rank {shard.number}" if shard.count > 1 else "evaluating")
            with ProgressBar(title, delay=1, pieces=worker.pieces) as bar:
                evaluation.execute(bar, self._show)
        are_complete = [evaluation.merge() for evaluation in runs.values()]
        if not all(are_complete):
            note(f"rank {shard.number} is done; the last process to finish merges and grades")
            return None
        return {name: self._graded(self.out / name) for name in runs}

    def _assignments(self) -> list[Assignment]:
        assignments: dict[str, Assignment] = {}
        for choices in self.choices:
            own = [assign(task, choices, self._count_tokens) for task in choose_tasks(choices)]
            for arm in self.arms.values():
                arm.check(own, choices)
            for work in own:
                if assignments.setdefault(work.task.name, work) is not work:
                    raise ValueError(f"the task {work.task.name} is named twice")
        if len({choices.e for choices in self.choices}) > 1:
            raise ValueError("LongBench-E is graded in its own way, so `e` must be the same for all tasks")
        return list(assignments.values())

    @functools.cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase:
        from ..apps.loading.models import load_tokenizer

        return load_tokenizer(self.loading)

    def _count_tokens(self, text: str) -> int:
        from ..hf.text.tokens import encode_text

        return len(encode_text(self._tokenizer, text))

    def _show(self, task: str, line: Json) -> None:
        if line.get("error"):
            note(f"{task}, record {line['index'] + 1} failed: {line['error']}")
        elif self.is_verbose and "pred" in line:
            note(f"{task}, record {line['index'] + 1}: {line['pred']!r}, expected {line['answers']}")

    @staticmethod
    def _graded(folder: Path) -> dict[str, Graded]:
        results = grade(folder)
        write_result(folder, results)
        return results


def exit_status(results: Results) -> int:
    return int(any(graded.count("error") for own in results.values() for graded in own.values()))
