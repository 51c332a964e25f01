"""One shape for the records of every benchmark."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..storage.json_files import Record
from .tasks import Task, as_answers


@dataclass(frozen=True)
class Sample:
    """`slots` fill the template. `labels` go into the prediction's line: `answers`, `all_classes`, `length`, ...

    `evidence` has the parts of the context that answer it, if they are known.
    """

    slots: dict[str, str]
    labels: dict[str, Any]
    evidence: Sequence[str] = ()


def to_sample(record: Record, task: Task) -> Sample:
    convert = {"longbench_v2": _longbench_v2, "infinitebench": _infinitebench}.get(task.suite, _longbench)
    try:
        sample = convert(record.fields, task)
        task.score("0", sample.labels["answers"], sample.labels["all_classes"])  # Fail now, not after hours.
    except ValueError as error:
        raise ValueError(f"{record.where}: {error}") from error
    return sample


def _longbench(fields: dict[str, Any], task: Task) -> Sample:
    slots = {"context": _text(fields, "context"), "input": _text(fields, "input")}
    length = fields.get("length")
    if length is None:
        length = len(f"{slots['context']} {slots['input']}".split())
    labels = {"answers": as_answers(_field(fields, "answers")), "all_classes": fields.get("all_classes")}
    return Sample(
        slots, labels | {"length": as_length(length), "_id": fields.get("_id")}, _evidence(fields, slots["context"])
    )


def _evidence(fields: dict[str, Any], context: str) -> list[str]:
    """Quotations from the context, or ranges of its characters. Other data sets use the name for other things."""
    marked = fields["evidence"] if isinstance(fields.get("evidence"), list) else []
    parts = (context[slice(*x)] if isinstance(x, list) and list(map(type, x)) == [int, int] else x for x in marked)
    return [part for part in parts if isinstance(part, str) and part.strip() and part in context]


def _longbench_v2(fields: dict[str, Any], task: Task) -> Sample:
    names = {"context": "context", "input": "question"} | {f"OPTION_{letter}": f"choice_{letter}" for letter in "ABCD"}
    labels = {name: fields.get(name) for name in ("length", "difficulty", "_id")}
    labels |= {"answers": [_text(fields, "answer")], "all_classes": None}
    return Sample({slot: _text(fields, name).strip() for slot, name in names.items()}, labels)


def _infinitebench(fields: dict[str, Any], task: Task) -> Sample:
    context = _text(fields, "content" if "content" in fields and "context" not in fields else "context")
    question = "" if fields.get("input") is None else _text(fields, "input")
    slots, answers = {"context": context, "input": question, "question": question}, as_answers(_field(fields, "answer"))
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


def as_length(value: Any) -> int:
    if not re.fullmatch(r"[0-9]{1,15}(\.0*)?", str(value).strip()):
        raise ValueError(f"`length` must be a whole number, not {value!r}")
    return int(float(value))


def _field(fields: dict[str, Any], name: str) -> Any:
    if name not in fields:
        raise ValueError(f"the record has no `{name}`")
    return fields[name]


def _text(fields: dict[str, Any], name: str) -> str:
    value = _field(fields, name)
    if not isinstance(value, str):
        raise ValueError(f"`{name}` must be a string")
    return value


def _find(pattern: str, question: str) -> re.Match[str]:
    found = re.search(pattern, question)
    if found is None:
        raise ValueError(f"`input` has nothing that matches {pattern}")
    return found
