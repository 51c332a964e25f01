"""From the user's choices to checked work, before any model loads."""

from __future__ import annotations

import hashlib
import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from ...run_config import RunConfig
from ...settings.checks import reject_unknown, require_count
from ...storage.files import read_text
from ...storage.json_files import Json
from .data_sets import is_saved
from .haystacks import TokenCounter, sentences_of, take_tokens
from .probes import Probe
from .question_files import QuestionFile
from .ruler import ruler_records
from .samples import FIELDS, Sample, to_sample
from .sources import load_records, tasks_in
from .tasks import LONGBENCH_E, QUESTION_PROBES, SUITES, TASKS, Task, require_metric
from .templates import find_template, require_slots, slots_in
from .whole_texts import text_questions

GENERATED = ("probes", "perplexity", "questions")
METHODS = ("attention", "document", "bm25")
_RESERVED = ("result", "manifest")
_MAX_LENGTH = 2**24


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What is asked: the flags of `inf-llm eval`, or a task's keys in a study."""

    data: Path | None = None
    tasks: Sequence[str] = ()
    e: bool = False
    limit: int | None = None
    prompts: str | None = None
    template: str | None = None
    metric: str | None = None
    fields: Mapping[str, str] = field(default_factory=dict)
    max_new_tokens: int | None = None
    no_chat: bool = False
    lengths: Sequence[int] = (4096, 16384)
    haystack: Path | None = None
    seed: int = 0
    questions: int = 1

    def __post_init__(self) -> None:
        for name in ("limit", "max_new_tokens", "questions"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), 1)
        for length in self.lengths:
            require_count("a length", length, 2)
        if not self.lengths or max(self.lengths) > _MAX_LENGTH:
            raise ValueError(f"give at least one length; the limit is {_MAX_LENGTH:,} tokens")
        if self.metric is not None:
            require_metric(self.metric)
        reject_unknown(self.fields, FIELDS, "field")
        if not all(isinstance(name, str) and name for name in self.fields.values()):
            raise ValueError("each of the fields needs your records' name for it, as in context=passage")


@dataclass(frozen=True)
class Assignment:
    task: Task
    template: str
    template_set: str
    samples: list[Sample]
    choices: Choices

    @property
    def e_split(self) -> bool:
        return self.choices.e

    def describe(self) -> Json:
        """For the manifest: all that decides this task's predictions and their score."""
        digest = hashlib.sha256()
        for sample in self.samples:
            digest.update(json.dumps([sample.slots, sample.labels], sort_keys=True).encode())
        return asdict(self.task) | {
            "prompts": self.template_set,
            "template": self.template,
            "samples": len(self.samples),
            "data_sha256": digest.hexdigest(),
            "extras_sha256": hashlib.sha256(json.dumps([each.extras for each in self.samples]).encode()).hexdigest(),
        }


@dataclass(frozen=True)
class Arm:
    """How one run reads. With no `max_source_chars`, passages fill the budget."""

    run: RunConfig
    method: str = "attention"
    max_source_chars: int | None = None

    def __post_init__(self) -> None:
        reject_unknown([self.method], METHODS, "method")
        if self.max_source_chars is not None:
            require_count("max_source_chars", self.max_source_chars, 1)

    def check(self, assignments: Sequence[Assignment], choices: Choices) -> None:
        if self.run.max_len and (choices.max_new_tokens or 0) >= self.run.max_len:
            raise ValueError(f"--max-new-tokens leaves no room for a prompt within max_len={self.run.max_len}")
        if self.method == "attention":
            return
        for work in assignments:
            if not all(sample.slots.get("input", "").strip() for sample in work.samples):
                raise ValueError(
                    f"--method {self.method} looks passages up by a question; {work.task.name} has records with none"
                )


def choose_tasks(choices: Choices) -> list[Task]:
    if choices.data and not choices.data.exists():
        raise FileNotFoundError(f"{choices.data} does not exist")
    tasks = [_task(name, choices) for name in task_names(choices)]
    if choices.e and (outside := [task.name for task in tasks if task.name not in LONGBENCH_E]):
        raise ValueError(f"{outside[0]} is not in LongBench-E, which has {', '.join(LONGBENCH_E)}")
    kinds = {"ruler" if task.suite == "ruler" else task.name for task in tasks if _reads_data(task)}
    if _is_one_file(choices.data) and len(kinds) > 1:
        raise ValueError(f"{choices.data} is one file, so it can serve one task; pass its folder")
    return tasks


def task_names(choices: Choices) -> list[str]:
    suites = SUITES | ({"longbench": LONGBENCH_E} if choices.e else {})
    names = choices.tasks or _tasks_in_data(choices)
    return list(dict.fromkeys(task for name in names for task in suites.get(name, [name])))


def _tasks_in_data(choices: Choices) -> list[str]:
    data = choices.data
    if data is None:
        raise ValueError("name the tasks with --tasks")
    if names := tasks_in(data, list(TASKS.values()), choices.e):
        return names
    if not _is_one_file(data):
        raise ValueError(f"{data} has no file named after a task; name the tasks with --tasks")
    return [data.name.split(".")[0]]


def _reads_data(task: Task) -> bool:
    return task.suite not in GENERATED or task.name in (*QUESTION_PROBES, "text_qa")


def _is_one_file(data: Path | None) -> bool:
    return data is not None and ((data.is_file() and data.suffix.lower() != ".zip") or is_saved(data))


def assign(task: Task, choices: Choices, count_tokens: TokenCounter) -> Assignment:
    template, template_set = _template(task, choices)
    slots = slots_in(template, task.name)
    if task.suite in GENERATED:
        samples = _generate(task, choices, count_tokens)
        require_slots(slots, samples[0].slots, task.name)
    elif task.suite == "ruler":
        records = ruler_records(choices.data, task, choices.lengths, choices.limit)
        samples = [to_sample(record, task, slots, choices.fields) for record in records]
    else:
        records = load_records(choices.data, task, choices.e)
        samples = [to_sample(record, task, slots, choices.fields) for record in records][: choices.limit]
    return Assignment(task, template, template_set, samples, choices)


def _template(task: Task, choices: Choices) -> tuple[str, str]:
    """With the name of its set."""
    if choices.template:
        return choices.template if "{" in choices.template else read_text(choices.template), "custom"
    template, template_set = find_template(task, choices.prompts)
    if task.name == "kv_retrieval" and '"{key}"' not in template:
        template = template.replace("{key}", '"{key}"')  # The official key comes with its quotes.
    return template, template_set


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
    if task.suite == "questions":
        if choices.data is None:
            raise ValueError(f"{task.name} needs texts with their questions as its data")
        return text_questions(
            choices.data, choices.lengths, choices.limit, choices.questions, count_tokens, choices.seed
        )
    haystack = read_text(choices.haystack) if choices.haystack else None
    if haystack is not None and not haystack.strip():
        raise ValueError(f"{choices.haystack} is empty")
    if task.suite == "probes":
        probe = Probe(task.name, count_tokens, haystack, _questions_for(task, choices.data))
        return probe.samples(choices.lengths, choices.limit or 5, choices.seed, choices.questions)
    length = max(choices.lengths)
    if haystack is None:
        haystack = " ".join(take_tokens(sentences_of(None, random.Random(choices.seed)), length + 64, count_tokens))
    if (available := count_tokens(haystack)) < length:
        raise ValueError(f"{choices.haystack} has {available:,} tokens, and --lengths asks for {length:,}")
    return [Sample({"context": haystack}, {"length": length})]


def _questions_for(task: Task, data: Path | None) -> QuestionFile | None:
    if task.name not in QUESTION_PROBES:
        return None
    if data is None or not data.is_file():
        raise ValueError(f"{task.name} needs a file of questions as its data, such as SQuAD's or HotpotQA's JSON")
    return QuestionFile.read(data)
