"""Real questions about whole texts, which keep their order."""

from __future__ import annotations

import random
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...storage.files import read_text
from ...storage.json_files import Record, parse_records, require_valid
from .haystacks import TokenCounter
from .samples import Sample
from .tasks import as_answers


def text_questions(
    data: Path, lengths: Sequence[int], limit: int | None, questions: int, count_tokens: TokenCounter, seed: int
) -> list[Sample]:
    """The first `limit` texts of each file that are long enough, each cut to the length and asked some `questions`."""
    samples = []
    for length in lengths:
        for path in sorted(data.glob("*.jsonl")) if data.is_dir() else [data]:
            records = require_valid(parse_records(read_text(path), str(path)))
            texts = [own for record in records if (own := _samples(record, path.stem, length, count_tokens))]
            for number, own in enumerate(texts[:limit]):
                samples += random.Random(f"{seed}/{number}").sample(own, min(questions, len(own)))
    if not samples:
        raise ValueError(f"{data} has no text of {min(lengths):,} tokens with a question that those answer")
    return samples


def _samples(record: Record, name: str, length: int, count_tokens: TokenCounter) -> list[Sample]:
    try:
        text = record.fields["text"]
        if count_tokens(text) < length:
            return []
        stop = bisect_left(range(len(text)), length, key=lambda stop: count_tokens(text[:stop]))
        return list(_answerable(text[:stop], record, {"all_classes": None, "length": length, "set": name}))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{record.where}: expected a `text` and its `questions` ({error!r})") from error


def _answerable(text: str, record: Record, labels: dict[str, object]) -> Iterator[Sample]:
    for each in record.fields["questions"]:
        if all(end <= len(text) for _, end in each["evidence"]):
            evidence = [part for start, end in each["evidence"] if (part := text[start:end]).strip()]
            slots = {"context": text, "input": each["question"].strip()}
            yield Sample(slots, labels | {"answers": as_answers(each["answers"])}, evidence)
