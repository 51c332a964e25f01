"""From the user's choices to checked work, before any model loads."""

from __future__ import annotations

import hashlib
import json
import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ..config import reject_unknown
from ..run_config import RunConfig
from ..storage.files import read_text
from .probes import TokenCounter, make_samples, sentences_of, take_tokens
from .samples import Sample, to_sample
from .sources import is_arrow, load_records, tasks_in
from .tasks import LONGBENCH_E, SUITES, TASKS, Task
from .templates import check_template, find_template

GENERATED = ("probes", "perplexity")
METHODS = ("attention", "document", "bm25")
_RESERVED = ("result", "manifest")


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The flags of `inf-llm eval` that decide what is asked."""

    data: Path | None = None
    tasks: Sequence[str] = ()
    e: bool = False
    limit: int | None = None
    prompts: str | None = None
    template: str | None = None
    metric: str | None = None
    max_new_tokens: int | None = None
    no_chat: bool = False
    lengths: Sequence[int] = (4096, 16384)
    haystack: Path | None = None
    seed: int = 0


@dataclass(frozen=True)
class Assignment:
    task: Task
    template: str
    template_set: str
    samples: list[Sample]

    def describe(self) -> dict[str, Any]:
        """For the manifest: all that decides this task's predictions and their score."""
        digest = hashlib.sha256()
        for sample in self.samples:
            digest.update(json.dumps([sample.slots, sample.labels], sort_keys=True).encode())
        return asdict(self.task) | {
            "prompts": self.template_set,
            "template": self.template,
            "samples": len(self.samples),
            "data_sha256": digest.hexdigest(),
        }


@dataclass(frozen=True)
class Variant:
    """How one run reads. With no `max_source_chars`, passages fill the budget."""

    run: RunConfig
    method: str = "attention"
    max_source_chars: int | None = None

    def check(self, assignments: Sequence[Assignment], choices: Choices) -> None:
        if self.run.max_len and (choices.max_new_tokens or 0) >= self.run.max_len:
            raise ValueError(f"--max-new-tokens leaves no room for a prompt within max_len={self.run.max_len}")
        for work in assignments if self.method != "attention" else ():
            if not all(sample.slots.get("input", "").strip() for sample in work.samples):
                raise ValueError(
                    f"--method {self.method} looks passages up by a question; {work.task.name} has records with none"
                )


def choose_tasks(choices: Choices) -> list[Task]:
    data, names = choices.data, list(choices.tasks)
    if data and not data.exists():
        raise FileNotFoundError(f"{data} does not exist")
    is_one_file = data is not None and ((data.is_file() and data.suffix.lower() != ".zip") or is_arrow(data))
    if data and not names:
        names = tasks_in(data, list(TASKS.values()), choices.e) or [data.name.split(".")[0]] * is_one_file
    if not names:
        raise ValueError(f"{f'{data} has no file named after a task; ' if data else ''}name the tasks with --tasks")
    suites = SUITES | ({"longbench": LONGBENCH_E} if choices.e else {})
    tasks = [
        _task(name, choices) for name in dict.fromkeys(each for name in names for each in suites.get(name, [name]))
    ]
    if choices.e and (outside := [task.name for task in tasks if task.name not in LONGBENCH_E]):
        raise ValueError(f"{outside[0]} is not in LongBench-E, which has {', '.join(LONGBENCH_E)}")
    if is_one_file and sum(task.suite not in GENERATED for task in tasks) > 1:
        raise ValueError(f"{data} is one file, so it can serve one task; pass its folder")
    return tasks


def assign(task: Task, choices: Choices, count_tokens: TokenCounter) -> Assignment:
    if task.suite in GENERATED:
        samples = _generate(task, choices, count_tokens)
    else:
        samples = [to_sample(record, task) for record in load_records(choices.data, task, choices.e)][: choices.limit]
    template, template_set = find_template(task, choices.prompts)
    if choices.template:
        is_file = "{" not in choices.template
        template, template_set = read_text(choices.template) if is_file else choices.template, "custom"
    if task.name == "kv_retrieval" and template_set != "custom" and '"{key}"' not in template:
        template = template.replace("{key}", '"{key}"')  # The official key comes with its quotes.
    check_template(template, samples[0].slots, task.name)
    return Assignment(task, template, template_set, samples)


def _task(name: str, choices: Choices) -> Task:
    if name in TASKS:
        task = TASKS[name]
    elif choices.data and choices.template and choices.metric:
        if not name or name in _RESERVED or set(name) & set("./\\"):
            raise ValueError(f"{name!r} cannot name a task; choose another name with --tasks")
        task = Task(name, "custom", choices.metric, 64)
    else:
        try:
            reject_unknown([name], [*TASKS, *SUITES], "task")
        except ValueError as error:
            raise ValueError(f"{error} (a task of your own needs --data, --template and --metric)") from None
    if task.suite == "perplexity":
        return task
    return replace(
        task,
        metric=choices.metric or task.metric,
        max_new_tokens=choices.max_new_tokens or task.max_new_tokens,
        chat=task.chat and not choices.no_chat,
    )


def _generate(task: Task, choices: Choices, count_tokens: TokenCounter) -> list[Sample]:
    haystack = read_text(choices.haystack) if choices.haystack else None
    if haystack is not None and not haystack.strip():
        raise ValueError(f"{choices.haystack} is empty")
    if task.suite == "probes":
        return make_samples(task.name, choices.lengths, choices.limit or 5, choices.seed, haystack, count_tokens)
    length = max(choices.lengths)
    if haystack is None:
        haystack = " ".join(take_tokens(sentences_of(None, random.Random(choices.seed)), length + 64, count_tokens))
    if (available := count_tokens(haystack)) < length:
        raise ValueError(f"{choices.haystack} has {available:,} tokens, and --lengths asks for {length:,}")
    return [Sample({"context": haystack}, {"length": length})]
