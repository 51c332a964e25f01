"""Whether `Document`'s answers can be checked: that it refuses what a text does not hold, and cites what it does.

    python benchmark/answers.py covidqa.jsonl xquad.en.json --config smollm3 [--count 10] [--text 0]

The files are as question_sets.py says, and need two texts each; a lone text is halved. One text is asked its own
questions, and those of the next. An answer is right if it has most of the words of a labelled one. Each result is
written as it comes, and the same command goes on from there.
"""

import argparse
import random
import re
import statistics
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from question_sets import Question, read_texts
from records import add_output_argument, write_record

from inf_llm import Document, Ranker
from inf_llm.apps.documents.limits import RANKER
from inf_llm.apps.loading.models import load_model, load_tokenizer
from inf_llm.run_config import load_run_config
from inf_llm.search.terms import terms_of
from inf_llm.storage.json_files import Journal

Text = tuple[str, list[Question]]


def moved(text: Text, parts: Sequence[tuple[int, int]]) -> Text:
    """These parts of it, with the questions whose evidence they hold."""

    def place(at: int) -> int:
        return sum(min(max(at - start, 0), stop - start) for start, stop in parts)

    kept = [q for q in text[1] if all(place(end) - place(start) == end - start for start, end in q.evidence)]
    questions = [q._replace(evidence=[(place(start), place(end)) for start, end in q.evidence]) for q in kept]
    return "".join(text[0][start:stop] for start, stop in parts), questions


def two_texts(path: Path, number: int) -> tuple[Text, Text]:
    texts = list(read_texts(path, 120_000 if path.suffix == ".json" else 10**9))
    if len(texts) == 1:
        size = len(texts[0][0])
        texts = [moved(texts[0], [half]) for half in ((0, size // 2), (size // 2, size))]
    return texts[number % len(texts)], texts[(number + 1) % len(texts)]


def shortened(text: Text, count: int, chars: int) -> Text:
    """Some of its questions, with the lines that hold their evidence and others, drawn by lot, up to `chars`."""
    rng = random.Random(0)
    questions = rng.sample(text[1], min(count, len(text[1])))
    lines = [found.span() for found in re.finditer(r".*\n*", text[0])]
    kept = {line for line in lines for q in questions for start, end in q.evidence if line[0] < end and start < line[1]}
    size = sum(stop - start for start, stop in kept)
    for start, stop in rng.sample(lines, len(lines)):
        if size < chars and (start, stop) not in kept:
            kept.add((start, stop))
            size += stop - start
    return moved((text[0], questions), sorted(kept))


def is_right(answer: str, question: Question) -> bool:
    said = set(terms_of(answer))
    return any(3 * len(said & label) >= 2 * len(label) for label in map(set, map(terms_of, question.answers)))


def ask(document: Document, questions: Sequence[Question], options: dict[str, Any]) -> list[dict[str, Any]]:
    answers = document.ask([q.question for q in questions], **options)
    return [
        {
            "question": q.question,
            "answer": answer.text,
            "is_refused": not answer.is_found,
            "is_right": answer.is_found and is_right(answer.text, q),
            "is_cited": any(a < line.end and line.start < b for line in answer.citations[:2] for a, b in q.evidence),
            "citations": len(answer.citations),
        }
        for q, answer in zip(questions, answers, strict=True)
    ]


def summary(results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    def share(name: str, rows: Sequence[dict[str, Any]]) -> str:
        return f"{sum(row[name] for row in rows)} of {len(rows)}"

    own = [row for row in results if row["is_own"]]
    return {
        "others_refused": share("is_refused", [row for row in results if not row["is_own"]]),
        "own_refused": share("is_refused", own),
        "right": share("is_right", own),
        "right_with_the_evidence_in_two_sources": share("is_cited", [row for row in own if row["is_right"]]),
        "sources": round(statistics.mean(row["citations"] for row in own), 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", help="and overrides such as model.quantization=int4")
    parser.add_argument("--config", default="smollm3")
    parser.add_argument("--text", type=int, default=0, help="which text of each file")
    parser.add_argument("--chars", type=int, default=56000, help="of a text")
    parser.add_argument("--count", type=int, default=20, help="questions of each of the two texts")
    parser.add_argument("--max-source-chars", type=int, default=5000)
    add_output_argument(parser, "answers")
    args = parser.parse_args()
    run = load_run_config(args.config, [each for each in args.files if each.startswith("model.")])
    tokenizer = load_tokenizer(run)
    model = load_model(run, tokenizer)
    ranker = Ranker(RANKER)
    options = {"max_source_chars": args.max_source_chars, "chat_template_kwargs": run.chat_template_kwargs}
    case = repr((run, args.text, args.chars, args.count, args.max_source_chars))
    journal = Journal(args.out.with_suffix(".each.jsonl"))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    results = [row for row in journal.read() if row["case"] == case]
    paths = [Path(each) for each in args.files if not each.startswith("model.")]
    for is_own, path in product((False, True), paths):
        (text, own), (_, others) = (shortened(each, args.count, args.chars) for each in two_texts(path, args.text))
        document = Document.read(model, tokenizer, text, skim=True, ranker=ranker)  # As `inf-llm ask` does.
        done = {row["question"] for row in results if (row["file"], row["is_own"]) == (path.name, is_own)}
        for row in ask(document, [q for q in (own if is_own else others) if q.question not in done], options):
            results.append(row | {"file": path.name, "is_own": is_own, "case": case})
            journal.append(results[-1])
    write_record(args.out, run, model.device, summary(results))


if __name__ == "__main__":
    main()
