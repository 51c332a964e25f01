"""Times questions to a very long text that is skimmed, beside tokenizing it and beside a short text.

python benchmark/skimming.py --haystack moby-dick.txt [--tokens 10000000]
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import psutil
from records import add_model_arguments, write_record

from inf_llm import Document, GreedySearch
from inf_llm.apps.loading.models import load_model, load_tokenizer
from inf_llm.run_config import load_run_config
from inf_llm.storage.files import read_text

FACTS = {"ferry to Skarra": "Dunlin", "baker's grey mare": "Thistle", "mayor's glider": "Juniper"}
SHORT = 100_000
PLAIN_READ = 16_384
PIECE = 2**20


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return round(time.perf_counter() - began, 2)


def with_facts(haystack: str, characters: int) -> str:
    text = (haystack * (characters // len(haystack) + 1))[:characters]
    for number, (thing, name) in enumerate(FACTS.items(), 1):
        at = text.index(". ", characters * number // (len(FACTS) + 1)) + 2
        text = f"{text[:at]}The {thing} is called {name}. {text[at:]}"
    return text


def chat(text: str, thing: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"{text}\n\nWhat is the {thing} called?"}]


def time_questions(searcher: GreedySearch, text: str) -> dict[str, float]:
    """To the first token. Later questions go on from the first one's context."""
    first, *later = FACTS
    made = []
    sources = []

    def ask(thing: str) -> None:
        *_, last = searcher.stream([chat("", thing)], context=made[0], max_new_tokens=1)
        sources.append(any(FACTS[thing] in source.text for source in last.sources))

    def read() -> None:
        made.append(Document.read(searcher.model, searcher.tokenizer, text, skim=True))
        made[1].ask(f"What is the {first} called?", 1)

    return {
        "searcher_first_s": seconds(lambda: made.append(searcher.prefill(chat(text, first)))),
        "searcher_later_s": median(seconds(lambda thing=thing: ask(thing)) for thing in later),
        "document_first_s": seconds(read),
        "document_later_s": median(seconds(lambda x=x: made[1].ask(f"What is the {x} called?", 1)) for x in later),
        "tokens": len(made[0]),
        "later_facts_found": sum(sources),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--haystack", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=10**7)
    add_model_arguments(parser, "skimming")
    args = parser.parse_args()
    run = load_run_config(args.config, ["model.memory=skim", *args.overrides])
    tokenizer = load_tokenizer(run)
    haystack = read_text(args.haystack)
    searcher = GreedySearch(load_model(run, tokenizer), tokenizer)
    ids = tokenizer.encode(haystack, verbose=False)
    short, long = (with_facts(haystack, tokens * len(haystack) // len(ids)) for tokens in (SHORT, args.tokens))
    searcher.prefill(input_ids=ids[:PLAIN_READ])  # Calibrates.

    figures = {"short": time_questions(searcher, short), "long": time_questions(searcher, long)}
    memory = psutil.Process().memory_info().rss
    pieces = (long[at : at + PIECE] for at in range(0, len(long), PIECE))
    tokenizing = seconds(lambda: [len(tokenizer.encode(piece, verbose=False)) for piece in pieces])
    write_record(args.out, run, searcher.model.device, figures | {"tokenizing_s": tokenizing, "rss_mb": memory >> 20})


if __name__ == "__main__":
    main()
