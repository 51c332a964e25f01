"""What each part of the search for a view is worth. Each is taken out in turn.

    python benchmark/search_parts.py covidqa.jsonl hotpotqa.jsonl [--text 1]

Files are as question_sets.py says. The first two texts are also asked for planted facts, in other words than theirs.
Each question is put in three ways: plainly, among instructions, and as the turn before a follow-up. A view is right if
it holds all the evidence. `p` is from a sign test over the questions.
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from unittest.mock import patch

import torch
from question_sets import Question, holds, read_texts
from records import add_output_argument, write_record
from reworded import planted
from scipy.stats import binomtest

from inf_llm import patch_settings
from inf_llm.apps.loading.models import load_model, load_tokenizer
from inf_llm.chat_format.prompts import encode_chat
from inf_llm.hf.heads.finder import ModelFinder
from inf_llm.run_config import load_run_config
from inf_llm.search import queries, ranking, words
from inf_llm.search.heads import BLOCK_SIZE
from inf_llm.search.index import TextIndex
from inf_llm.search.reading import reading_all, reading_samples, with_heads
from inf_llm.search.selection import Source
from inf_llm.view import requests
from inf_llm.view.frame import Sizes, frame_of
from inf_llm.view.passages import Means, Search
from inf_llm.view.prompt import Prompt

Change = Callable[[], AbstractContextManager]
END_CHARS = 2000  # Evidence that lies this near the end may be in sight with no search.

# Model-written.
BEFORE = "That was the whole text. Please read it with care before you reply."
AFTER = "Keep the reply short, and use the words of the text where you can. Do not explain your reasoning."
FOLLOW_UP = "Please answer that."

CHANGES: dict[str, Change] = {
    "as it is": nullcontext,
    "no heads": lambda: patch.object(ranking.Ranking, "_uses_heads", False),
    "a plain mean of the heads": lambda: patch.object(ranking, "_ROOT", 1),
    "words not weighed by clarity": lambda: patch.object(ranking, "_weight_of_words", lambda query: 1),
    "a clarity that a word or two can fill": lambda: patch.object(words, "_UNMATCHED", 1e-6),
    "no words of neighbouring blocks": lambda: patch.object(words, "_NEIGHBOUR", 0),
    "no saturation": lambda: patch.object(words, "_SATURATION", 1e6),
    "one query": lambda: patch.object(queries, "_MOST", 1),
    "two queries": lambda: patch.object(queries, "_MOST", 2),
    "no sentence of the turn before": lambda: patch.object(requests.Asker, "_sentence_before", lambda *_: []),
    "no heads to find the request": lambda: patch.object(Views, "probe", staticmethod(requests.by_nearness)),
    "attention for its square root": lambda: patch.object(
        queries.Query, "weight", property(lambda query: query.match.clarity * query.wording.attention)
    ),
    "twice the samples": lambda: patch.object(ranking, "_SHORTLIST", 2 * ranking._SHORTLIST),
}


class Views:
    """Of one text, as the three ways of searching make them. What the model computes is kept for the next change."""

    def __init__(self, finder: ModelFinder, sizes: Sizes, text: str) -> None:
        self._finder = finder
        self._sizes = sizes
        self._text = text
        self._probe = cache(finder.probe)
        self._query = cache(lambda text, heads: finder.queries([text], heads)[0])
        ids = self._ids([text])
        starts = range(0, len(ids) - BLOCK_SIZE, BLOCK_SIZE)
        skimmed = TextIndex().with_blocks([finder.spell(ids, at, at + BLOCK_SIZE) for at in starts])
        skimmed = with_heads(skimmed, finder)
        *_, indexed = reading_all(skimmed, finder.keys)
        self._indexes = {"full": skimmed, "index": indexed, "skim": skimmed}
        self._offset = skimmed.text.index(text[:100])

    def probe(self, ids: Sequence[int]) -> Sequence[float]:
        return self._probe(tuple(ids))

    def queries(self, texts: Sequence[str], heads: Sequence) -> list[torch.Tensor]:
        return [self._query(text, tuple(heads)) for text in texts]

    def prompts(self, question: str) -> Iterator[Prompt]:
        for turns in (
            [f"{self._text}\n\n{question}"],
            [f"{self._text}\n\n{BEFORE} {question} {AFTER}"],
            [self._text, f"You may wonder: {question}", FOLLOW_UP],
        ):
            yield Prompt(self._ids(turns), self._finder.markup, self._finder.spell)

    def passages(self, prompt: Prompt, memory: str) -> list[Source]:
        """In characters of the text."""
        frame = frame_of(prompt, len(prompt.ids), self._sizes)
        index = self._indexes[memory].head(frame.end.start // BLOCK_SIZE)
        search = Search(prompt, frame, index, Means(self.probe, None if memory == "full" else self, None), ())
        for read in reading_samples(self._indexes[memory], search.ranking.shortlist, self._finder.keys):
            self._indexes[memory] = read
        found = search.select(0, self._indexes[memory].samples)
        return [Source(self._character(prompt, s.start), self._character(prompt, s.end), 0) for s in found.sources]

    def _ids(self, turns: Sequence[str]) -> list[int]:
        roles = ("user", "assistant", "user")
        chat = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
        return encode_chat(self._finder.tokenizer, chat)

    def _character(self, prompt: Prompt, token: int) -> int:
        block = token // BLOCK_SIZE
        return self._indexes["full"].edges[block] + len(prompt.text(range(block * BLOCK_SIZE, token))) - self._offset


def right_views(views: Views, question: Question) -> Iterator[tuple[str, str, int]]:
    """For each change and each setting of `memory`, in how many of the three ways the question finds its evidence."""
    prompts = list(views.prompts(question.question))
    for name, change in CHANGES.items():
        with change():
            for memory in ("full", "index", "skim"):
                yield name, memory, sum(holds(views.passages(prompt, memory), question) for prompt in prompts)


def texts_of(args: argparse.Namespace) -> Iterator[tuple[str, str, list[Question]]]:
    """Each with its questions, after their kind."""
    texts = [each for path in args.files for each in list(read_texts(path, args.chars))[args.text : args.text + 1]]
    for text, questions in texts:
        far = [q for q in questions if all(end < len(text) - END_CHARS for _, end in q.evidence)]
        yield "real", text, random.Random(0).sample(far, min(args.count, len(far)))
    for text, _ in texts[:2]:
        yield "reworded", *planted(text)


def compared(own: Sequence[int], unchanged: Sequence[int]) -> dict[str, float]:
    better = sum(a > b for a, b in zip(own, unchanged, strict=True))
    worse = sum(a < b for a, b in zip(own, unchanged, strict=True))
    chance = binomtest(better, better + worse).pvalue if better + worse else 1
    return {"found": round(100 * sum(own) / (3 * len(own)), 1), "p": round(chance, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--config", default="smollm2")
    parser.add_argument("--text", type=int, default=0, help="which text of each file")
    parser.add_argument("--chars", type=int, default=56000, help="of a text")
    parser.add_argument("--count", type=int, default=40, help="questions for each text")
    parser.add_argument("--view", type=int, default=896, help="tokens (default: as beside a budget of 2,112)")
    add_output_argument(parser, "search_parts")
    args = parser.parse_args()
    run = load_run_config(args.config)
    tokenizer = load_tokenizer(run)
    model = load_model(run, tokenizer)
    sizes = Sizes(args.view, args.view, args.view // 2, patch_settings(model).n_local // 8, grows=False)
    for kind, texts in groupby(texts_of(args), itemgetter(0)):
        results: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for _, text, questions in texts:
            views = Views(ModelFinder(model, tokenizer), sizes, text)
            for name, memory, right in (each for question in questions for each in right_views(views, question)):
                results[name][memory].append(right)
        for name, own in results.items():
            figures = {memory: compared(own[memory], results["as it is"][memory]) for memory in own}
            case = {"kind": kind, "search": name, "questions": len(own["full"])}
            write_record(args.out, run, model.device, case | figures)


if __name__ == "__main__":
    with torch.no_grad():
        main()
