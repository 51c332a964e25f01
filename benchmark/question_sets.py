"""Long texts with questions whose evidence is marked, for the other scripts here.

A file is SQuAD's JSON, whose paragraphs are joined into texts, or JSON Lines with a `text` and its `questions`, each
with `question`, `answers` and `evidence` (ranges of characters).
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from inf_llm.search.selection import Source
from inf_llm.storage.files import read_text
from inf_llm.storage.json_files import parse_records, require_valid


class Question(NamedTuple):
    question: str
    answers: Sequence[str]
    evidence: Sequence[Sequence[int]]


def read_texts(path: Path, chars: int) -> Iterator[tuple[str, list[Question]]]:
    for record in require_valid(parse_records(read_text(path), str(path))):
        if "data" in record.fields:
            yield from join_paragraphs([p for article in record.fields["data"] for p in article["paragraphs"]], chars)
        else:
            questions = [Question(*(each[name] for name in Question._fields)) for each in record.fields["questions"]]
            yield record.fields["text"][:chars], questions


def join_paragraphs(paragraphs: list[dict[str, Any]], chars: int) -> Iterator[tuple[str, list[Question]]]:
    text, questions = "", []
    for paragraph in paragraphs:
        for each in (each for each in paragraph["qas"] if each["answers"]):
            answer = each["answers"][0]["text"]
            start = len(text) + each["answers"][0]["answer_start"]
            questions.append(Question(each["question"], [answer], [(start, start + len(answer))]))
        text += paragraph["context"] + "\n\n"
        if len(text) >= chars or paragraph is paragraphs[-1]:
            yield text[:chars], questions
            text, questions = "", []


def holds(sources: Sequence[Source], question: Question) -> bool:
    """Whether the middle of each range of evidence is in a passage."""
    return all(any(s.start <= (start + end) // 2 < s.end for s in sources) for start, end in question.evidence)
