"""Questions with the paragraphs that answer them, from a file that the user names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...storage.files import read_text
from ...storage.json_files import Json, parse_records, require_valid
from .tasks import as_answers

_FORMATS = "SQuAD's JSON, HotpotQA's JSON, or lines with a `text` and its `questions`"


@dataclass(frozen=True)
class Question:
    text: str
    answers: list[str]
    paragraphs: list[str]


@dataclass(frozen=True)
class QuestionFile:
    """`paragraphs` are all that it has, each once, whether or not a question needs them."""

    questions: Sequence[Question]
    paragraphs: Sequence[str]

    @classmethod
    def read(cls, path: Path) -> QuestionFile:
        questions: list[Question] = []
        paragraphs: list[str] = []
        for record in require_valid(parse_records(read_text(path), str(path))):
            try:
                for part in _parts(record.fields):
                    questions += [each for each in part.questions if each.answers and each.paragraphs]
                    paragraphs += part.paragraphs
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                raise ValueError(f"{record.where}: expected {_FORMATS} ({error!r})") from error
        if not questions:
            raise ValueError(f"{path} has no question with an answer and its evidence")
        return cls(questions, list(dict.fromkeys(paragraphs)))


def _parts(fields: Json) -> Iterator[QuestionFile]:
    if "data" in fields:
        yield from (_squad(paragraph) for article in fields["data"] for paragraph in article["paragraphs"])
    elif "supporting_facts" in fields:
        yield _hotpot(fields)
    else:
        yield _marked_text(fields)


def _squad(paragraph: Json) -> QuestionFile:
    own = [paragraph["context"].strip()]
    questions = [
        Question(each["question"].strip(), as_answers([answer["text"] for answer in each["answers"]]), own)
        for each in paragraph["qas"]
    ]
    return QuestionFile(questions, own)


def _hotpot(fields: Json) -> QuestionFile:
    paragraphs = {title: f"{title}\n{''.join(sentences)}" for title, sentences in fields["context"]}
    titles = dict.fromkeys(title for title, _ in fields["supporting_facts"])
    is_answerable = titles.keys() <= paragraphs.keys()  # Not so for many questions of its "fullwiki" set.
    needed = [paragraphs[title] for title in titles] if is_answerable else []
    question = Question(fields["question"].strip(), as_answers(fields["answer"]), needed)
    return QuestionFile([question], list(paragraphs.values()))


def _marked_text(fields: Json) -> QuestionFile:
    """Blank lines part its paragraphs, and a question's `evidence` has ranges of its characters."""
    found = list(re.finditer(r"(?s)\S.*?(?=\n\s*\n|\Z)", fields["text"]))

    def holding(evidence: Sequence[Sequence[int]]) -> list[str]:
        return [each[0] for each in found if any(each.start() < end and start < each.end() for start, end in evidence)]

    questions = [
        Question(each["question"].strip(), as_answers(each["answers"]), holding(each["evidence"]))
        for each in fields["questions"]
    ]
    return QuestionFile(questions, [each[0] for each in found])
