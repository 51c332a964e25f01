"""What each way of finding passages is worth, and what it costs a question.

    python benchmark/passages.py benchmark/code_questions.jsonl covidqa.jsonl --arms words,heads,default

A file of questions about code names an installed package, and lines of it that answer. Other files are as for
question_sets.py. An arm is `words`; `heads`, the model's own on the best matches; `default`, the commands' ranker; or
the name of another embedding model or of a cross-encoder.
"""

import argparse
import importlib.util
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from question_sets import holds, read_texts
from records import add_output_argument, write_record
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from inf_llm import Ranker
from inf_llm.apps.documents.finding import Finder
from inf_llm.apps.documents.library import skimmed
from inf_llm.apps.documents.limits import COMMANDS_SOURCE_CHARS, RANKER
from inf_llm.apps.loading.models import load_model, load_tokenizer
from inf_llm.apps.readers.text_files import TextFile
from inf_llm.hf.heads.finder import ModelFinder
from inf_llm.run_config import load_run_config
from inf_llm.search.queries import Wording, queries_for
from inf_llm.search.ranking import Ranking
from inf_llm.search.reading import reading_samples, with_heads
from inf_llm.search.selection import Source
from inf_llm.storage.files import read_text
from inf_llm.storage.json_files import parse_records, require_valid


class Case(NamedTuple):
    kind: str
    question: str
    is_answered_by: Callable[[str, Sequence[Source]], bool]


class CrossEncoder:
    def __init__(self, name: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(name)
        self._model = AutoModelForSequenceClassification.from_pretrained(name)

    def similarities(self, question: str, passages: Sequence[str]) -> np.ndarray:
        pairs = (
            self._tokenizer(question, " ".join(each.split()), truncation=True, return_tensors="pt") for each in passages
        )
        return np.array([float(self._model(**pair).logits[0, 0]) for pair in pairs], np.float32)


def texts_of(path: Path, args: argparse.Namespace) -> Iterator[tuple[list[TextFile], list[Case], int]]:
    """Each with its questions, and the size of their passages."""
    records = [record.fields for record in require_valid(parse_records(read_text(path), str(path)))]
    if "package" not in records[0]:
        for text, questions in list(read_texts(path, 10**9))[args.text : args.text + 1]:
            chosen = random.Random(0).sample(questions, min(args.count, len(questions)))
            cases = [Case(path.stem, q.question, lambda _, sources, q=q: holds(sources, q)) for q in chosen]
            yield [TextFile("text", None, text)], cases, 2000
        return
    for package, own in groupby(records, lambda record: record["package"]):
        paths = sorted(Path(importlib.util.find_spec(package).origin).parent.rglob("*.py"))
        kinds = {False: "code, in its words", True: "code, in other words"}
        cases = [Case(kinds[each["is_reworded"]], each["question"], partial(has_any, each["lines"])) for each in own]
        yield [TextFile(str(each), each, read_text(each)) for each in paths], cases, COMMANDS_SOURCE_CHARS


def has_any(lines: Sequence[str], text: str, sources: Sequence[Source]) -> bool:
    return any(line in text[source.start : source.end] for source in sources for line in lines)


def read_by_heads(finder: Finder, reader: ModelFinder, question: str) -> None:
    """As a skimmed prompt does: the heads read the samples that the words lead to."""
    hidden = finder._outside(finder.scope(question))
    finder._reader = reader
    finder.index = with_heads(finder.index, reader)
    ranking = Ranking(
        finder.index, queries_for([Wording(question)], [], partial(finder._match, hidden)), hidden, reader
    )
    for index in reading_samples(finder.index, ranking.shortlist, reader.keys):
        finder.index = index


def ranker_for(arm: str) -> Any:
    if arm in ("words", "heads"):
        return None
    return CrossEncoder(arm) if "cross-encoder" in arm else Ranker(RANKER if arm == "default" else arm)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--arms", default="words,heads,default")
    parser.add_argument("--config", default="smollm2", help="whose tokenizer and heads serve")
    parser.add_argument("--text", type=int, default=0, help="which text of each file")
    parser.add_argument("--count", type=int, default=40, help="questions for each text")
    add_output_argument(parser, "passages")
    args = parser.parse_args()
    run = load_run_config(args.config)
    tokenizer = load_tokenizer(run)
    for arm in args.arms.split(","):
        reader = ModelFinder(load_model(run, tokenizer), tokenizer) if arm == "heads" else None
        began = time.process_time()
        ranker = ranker_for(arm)
        if reader:
            reader.empty_keys()
        figures: dict[str, Any] = {"arm": arm, "seconds_to_start": round(time.process_time() - began, 1)}
        results = []
        for files, cases, size in (each for path in args.files for each in texts_of(path, args)):
            finder, _ = skimmed(tokenizer, files, ranker)
            for case in cases:
                began = time.process_time()
                if reader:
                    read_by_heads(finder, reader, case.question)
                sources = finder.find(case.question, size).passages
                share = sum(source.end - source.start for source in sources) / size
                results.append(
                    (case.kind, case.is_answered_by(finder.index.text, sources), time.process_time() - began, share)
                )
        for kind in dict.fromkeys(result[0] for result in results):
            hits = [result[1] for result in results if result[0] == kind]
            figures[kind] = f"{sum(hits)} of {len(hits)}"
        figures["seconds"], figures["room_used"] = (
            round(statistics.mean(each[i] for each in results), 2) for i in (2, 3)
        )
        write_record(args.out, run, torch.device("cpu"), figures)


if __name__ == "__main__":
    with torch.no_grad():
        main()
