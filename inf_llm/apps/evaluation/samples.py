"""One shape for the records of every benchmark."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...storage.json_files import Json, Record
from .tasks import Task, as_answers
from .templates import require_slots

FIELDS = ("context", "input", "answers", "all_classes", "length", "evidence", "_id")  # That a record may rename.

_LONGEST_KEPT = 200  # Characters of a field that goes on into the prediction's line.
_LONGEST_QUESTION = 1000
# Grading reads these, so a record's own field of such a name moves aside.
_OF_A_PREDICTION = """pred response prediction finish_reason token_length truncated error sources reasoning_content
    evidence_seen index prompts loss ground_truth label answer outputs depth score question read_by""".split()


@dataclass(frozen=True)
class Sample:
    """`slots` fill the template. `labels` go into the prediction's line: `answers`, `all_classes`, `length`, ...

    `evidence` has the parts of the context that answer it, if they are known. `extras` are the record's other short
    fields, such as its `id` or `category`.
    """

    slots: dict[str, str]
    labels: Json
    evidence: Sequence[str] = ()
    extras: Json = field(default_factory=dict)

    def line(self, prediction: Json, task: Task) -> Json:
        line = prediction | self.labels
        if "pred" in line:
            score = 0.0 if line.get("error") else task.score(line["pred"], line["answers"], line["all_classes"])
            line |= {"score": round(score, 4), "question": self.slots["input"].strip()[-_LONGEST_QUESTION:]}
        for name, value in self.extras.items():
            line[f"input_{name}" if name in (*_OF_A_PREDICTION, *line) else name] = value
        return line


def to_sample(record: Record, task: Task, slots: Sequence[str], renamed: Mapping[str, str]) -> Sample:
    """`slots` are those of its template. `renamed` has the record's names for our fields."""
    convert = {"longbench_v2": _longbench_v2, "infinitebench": _infinitebench, "ruler": _ruler}.get(
        task.suite, _longbench
    )
    try:
        fields = record.fields | {ours: _field(record.fields, theirs) for ours, theirs in renamed.items()}
        if task.suite == "custom" and "input" not in slots:
            fields.setdefault("input", "")
        sample = convert(fields, task)
        task.score("0", sample.labels["answers"], sample.labels["all_classes"])  # Fail now, not after hours.
        require_slots(slots, sample.slots | fields, task.name)
    except ValueError as error:
        raise ValueError(f"{record.where}: {error}") from error
    more = {name: _as_slot(fields[name]) for name in slots if name not in sample.slots}
    used = {*FIELDS, *renamed.values()}
    extras = {name: value for name, value in fields.items() if name not in used and _is_short(value)}
    return replace(sample, slots=sample.slots | more, extras=extras if convert is _longbench else {})


def _as_slot(value: object) -> str:
    """A list gets a line for each item, and a mapping a line "key. value" for each."""
    if isinstance(value, list):
        return "\n".join(map(_as_slot, value))
    if isinstance(value, dict):
        return "\n".join(f"{key}. {_as_slot(each)}" for key, each in value.items())
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _is_short(value: object) -> bool:
    return isinstance(value, str | int | float) and len(str(value)) <= _LONGEST_KEPT


def _longbench(fields: Json, task: Task) -> Sample:
    slots = {"context": _text(fields, "context"), "input": _text(fields, "input")}
    length = fields.get("length")
    if length is None:
        length = len(f"{slots['context']} {slots['input']}".split())
    labels = {"answers": as_answers(_field(fields, "answers")), "all_classes": fields.get("all_classes")}
    return Sample(
        slots, labels | {"length": as_length(length), "_id": fields.get("_id")}, _evidence(fields, slots["context"])
    )


def _evidence(fields: Json, context: str) -> list[str]:
    """Quotations from the context, or ranges of its characters. Other data sets use the name for other things."""
    marked = fields["evidence"] if isinstance(fields.get("evidence"), list) else []
    parts = (context[slice(*x)] if isinstance(x, list) and list(map(type, x)) == [int, int] else x for x in marked)
    return [part for part in parts if isinstance(part, str) and part.strip() and part in context]


def _longbench_v2(fields: Json, task: Task) -> Sample:
    names = {"context": "context", "input": "question"} | {f"OPTION_{letter}": f"choice_{letter}" for letter in "ABCD"}
    labels = {name: fields.get(name) for name in ("length", "difficulty", "_id")}
    labels |= {"answers": [_text(fields, "answer")], "all_classes": None}
    return Sample({slot: _text(fields, name).strip() for slot, name in names.items()}, labels)


def _infinitebench(fields: Json, task: Task) -> Sample:
    context = _text(fields, "content" if "content" in fields and "context" not in fields else "context")
    question = "" if fields.get("input") is None else _text(fields, "input")
    slots = {"context": context, "input": question, "question": question}
    answers = as_answers(_field(fields, "answer"))
    if task.metric in ("choice", "debug"):
        options = as_answers(_field(fields, "options"))
        if len(options) != 4 or not answers or answers[0] not in options:
            raise ValueError("`options` must be four strings, with the answer among them")
        slots |= {f"OPTION_{letter}": option for letter, option in zip("ABCD", options, strict=True)}
        answers = [answers[0], "ABCD"[options.index(answers[0])]]
    elif task.name == "kv_retrieval":
        slots["key"] = _find('"(.+?)"', question)[1]
    elif task.name == "math_find":
        slots["prefix"] = f"What is {_find('(The .+) of', question)[1].lower()} in the following list?"
    elif task.name == "code_run":
        slots["func_call"], slots["func"] = _find(r"(func_\d+)\(-?\d+\)", question).group(0, 1)
    return Sample(
        slots, {"answers": answers, "all_classes": None, "length": len(context.split()), "_id": fields.get("id")}
    )


def _ruler(fields: Json, task: Task) -> Sample:
    """Its own scripts write the question as the prompt's last line, and kvpress keeps it apart."""
    if "context" in fields:
        context, question = _text(fields, "context"), _text(fields, "question")
    else:
        whole = _text(fields, "input")
        cut = whole.rstrip().rfind("\n") + 1
        context, question = whole[:cut], whole[cut:]
    prefix = "" if fields.get("answer_prefix") is None else _text(fields, "answer_prefix")
    answers = as_answers(_field(fields, "answer" if "answer" in fields else "outputs"))
    labels = {"answers": answers, "all_classes": None, "length": as_length(fields.get("length", len(context.split())))}
    return Sample({"context": context, "input": question, "answer_prefix": prefix}, labels)


def as_length(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,15}(\.0*)?", str(value).strip()):
        raise ValueError(f"`length` must be a whole number, not {value!r}")
    return int(float(str(value)))


def _field(fields: Json, name: str) -> object:
    if name not in fields:
        raise ValueError(f"the record has no `{name}`, only {', '.join(fields)[:200]}")
    return fields[name]


def _text(fields: Json, name: str) -> str:
    value = _field(fields, name)
    if not isinstance(value, str):
        raise ValueError(f"`{name}` must be a string")
    return value


def _find(pattern: str, question: str) -> re.Match[str]:
    found = re.search(pattern, question)
    if found is None:
        raise ValueError(f"`input` has nothing that matches {pattern}")
    return found
