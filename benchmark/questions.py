"""Real questions about long texts, beside keyword search.

    python benchmark/questions.py xquad.en.json COVID-QA.json [--count 32] [model.memory=index ...]

A file is SQuAD's JSON, whose paragraphs are joined into texts, or JSON Lines with a `text` and its `questions`, each
with `question`, `answers` and `evidence` (ranges of characters).

Each way of reading is rated by the log-probability that it gives the labelled answer, from 0 (the stock model shown
only the text's end) to 100 (the stock model shown the evidence). It also counts the evidence that passages hold.
"""

import argparse
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from records import add_output_argument, write_record

from inf_llm import Document, GreedySearch, patch_hf, patch_settings, unpatch_hf
from inf_llm.apps.documents.finding import Finder, quote
from inf_llm.apps.documents.indexer import index_words
from inf_llm.apps.loading.models import load_model, load_tokenizer
from inf_llm.chat_format.prompts import common_start, encode_chat
from inf_llm.hf.text.tokens import encode_text
from inf_llm.run_config import load_run_config
from inf_llm.search.selection import Source
from inf_llm.storage.files import read_text
from inf_llm.storage.json_files import parse_records, require_valid

ANSWER_TOKENS = 16
MARGIN = 250
END_CHARS = 2000
SHARED_LESS = 128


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


def measure(searcher: GreedySearch, text: str, questions: list[Question], args: argparse.Namespace) -> dict[str, list]:
    model = searcher.model
    tokenizer = searcher.tokenizer
    figures = {}
    answers = [encode_text(tokenizer, " " + q.answers[0].strip())[:ANSWER_TOKENS] for q in questions]

    def logprobs(shown: Sequence[str]) -> list[float]:
        contents = (
            f"{own}\n\n{q.question} {args.instructions}".strip() for own, q in zip(shown, questions, strict=True)
        )
        opening = encode_text(tokenizer, "In short:")
        prompts = [encode_chat(tokenizer, [{"role": "user", "content": each}]) + opening for each in contents]
        shared = max(min(common_start(prompts[0], ids) for ids in prompts) - SHARED_LESS, 1)
        context = searcher.prefill(input_ids=prompts[0][:shared])
        starts = [len(ids) - shared for ids in prompts]
        rows = [ids[shared:] + answer for ids, answer in zip(prompts, answers, strict=True)]
        return list(map(sum, searcher.score(input_ids=rows, start=starts, context=context)))

    figures["inf_llm"] = logprobs([text] * len(questions))
    unpatch_hf(model)
    asked = [q.question for q in questions]
    limit = args.max_source_chars
    keywords = Finder(index_words(tokenizer, text))
    by_words = [keywords.find(question, limit).passages for question in asked]
    evidence = [[Source(max(a - MARGIN, 0), b + MARGIN, 0) for a, b in q.evidence] for q in questions]
    figures["end"] = logprobs([text[-END_CHARS:]] * len(questions))
    for name, found in (("evidence", evidence), ("bm25", by_words)):
        figures[name] = logprobs([quote(text, sources) for sources in found])
    by_document = Document.read(model, tokenizer, text).find(asked, max_source_chars=limit)
    for name, found in (("document_finds", by_document), ("bm25_finds", by_words)):
        figures[name] = list(map(holds, found, questions))
    return figures


def summary(figures: dict[str, list]) -> dict[str, Any]:
    def rating(name: str, sample: Sequence[int]) -> float:
        own, low, high = (sum(figures[each][i] for i in sample) for each in (name, "end", "evidence"))
        return 100 * (own - low) / (high - low)

    everyone = range(len(figures["end"]))
    rng = random.Random(0)
    samples = (rng.choices(everyone, k=len(everyone)) for _ in range(1000))
    leads = statistics.quantiles((rating("inf_llm", each) - rating("bm25", each) for each in samples), n=40)
    return {
        "questions": len(everyone),
        **{name: round(rating(name, everyone), 1) for name in ("inf_llm", "bm25")},
        "lead_95_interval": [round(leads[0], 1), round(leads[-1], 1)],
        **{name: round(100 * statistics.mean(figures[name]), 1) for name in ("document_finds", "bm25_finds")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", help="and overrides such as model.topk=16")
    parser.add_argument("--config", default="smollm2")
    parser.add_argument("--text", type=int, default=0, help="which text of each file")
    parser.add_argument("--chars", type=int, default=56000, help="of a text")
    parser.add_argument("--count", type=int, default=32, help="questions for each text")
    parser.add_argument("--instructions", default="", help="put after each question")
    parser.add_argument("--max-source-chars", type=int, default=2000)
    add_output_argument(parser, "questions")
    args = parser.parse_args()
    run = load_run_config(args.config, [each for each in args.files if each.startswith("model.")])
    tokenizer = load_tokenizer(run)
    searcher = GreedySearch(load_model(run, tokenizer), tokenizer)
    pooled = defaultdict(list)
    case = {name: getattr(args, name) for name in ("text", "chars", "instructions", "max_source_chars")}
    beyond_window = 6 * patch_settings(searcher.model).n_local  # Characters.
    for path in (Path(each) for each in args.files if not each.startswith("model.")):
        for text, questions in list(read_texts(path, args.chars))[args.text : args.text + 1]:
            far = [q for q in questions if all(end < len(text) - beyond_window for _, end in q.evidence)]
            if not far:
                raise SystemExit(f"{path}: no question's evidence lies before the window; raise --chars")
            patch_hf(searcher.model, tokenizer=tokenizer, **run.settings)
            figures = measure(searcher, text, random.Random(0).sample(far, min(args.count, len(far))), args)
            write_record(args.out, run, searcher.model.device, {"file": path.name} | case | summary(figures))
            for name, values in figures.items():
                pooled[name] += values
    if not pooled:
        raise SystemExit(f"no file has a text number {args.text}")
    write_record(args.out, run, searcher.model.device, {"file": "all"} | case | summary(pooled))


if __name__ == "__main__":
    main()
