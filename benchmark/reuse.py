"""What a store of pieces saves. Each figure is a ratio of two readings in one run.

    python benchmark/reuse.py --haystack moby-dick.txt [edits] [folder] [probes] [agent] [cost]

edits: the time to the first token of a long prompt after each of four edits, against its first reading. The logits are
    compared with those of a new process that has no store.
folder: the same prompt from a folder, in a new process, against reading it.
probes: 20 prompts that each hide a fact in one text of half the length, against the first of them.
agent: the tokens that are read over 30 turns of an agent, against those that a prefix cache alone would leave to read.
    Its system prompt has a clock, and it prunes old tool results. One layer runs, since only counts matter.
cost: how many tokens go through the model for each token of the text, and for a changed word. No model runs.

With --against, a first reading of a quarter of the length takes turns with that of another checkout of inf_llm.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timed_reading
import torch
from records import add_model_arguments, write_record
from timed_reading import Reader, Reading

import inf_llm
from inf_llm.apps.loading.models import load_stock_model, load_tokenizer, resolve_settings
from inf_llm.chat_format.prompts import common_start, encode_chat
from inf_llm.hf.text.markup import markup_of
from inf_llm.pieces.cuts import pieces_of
from inf_llm.run_config import RunConfig, load_run_config
from inf_llm.storage.files import read_text

QUESTION = "\n\nWho is the captain of the ship?"
PROBES, TURNS = 20, 30
PRUNED_AFTER = 3  # Turns.

Figures = dict[str, object]


def reader_arguments(run: RunConfig, **store: object) -> dict[str, Any]:
    return {"path": run.path, "dtype": run.dtype or "float32", "settings": dict(run.settings), "store": store}


def in_a_new_process(run: RunConfig, ids: Sequence[int], checkout: Path | None = None, **store: object) -> Reading:
    given = json.dumps(reader_arguments(run, **store) | {"ids": ids})
    environment = os.environ | ({"PYTHONPATH": str(checkout)} if checkout else {})
    command = [sys.executable, timed_reading.__file__]
    return Reading(*json.loads(subprocess.check_output(command, input=given, text=True, env=environment)))


def difference(first: Reading, second: Reading) -> float:
    return max(abs(a - b) for a, b in zip(first.logits, second.logits, strict=True))


@dataclass
class Measures:
    run: RunConfig
    haystack: str
    length: int

    def __post_init__(self) -> None:
        self._tokenizer = load_tokenizer(self.run)
        self._ids = self._tokenizer.encode(self.haystack[: 12 * self.length], add_special_tokens=False, verbose=False)
        if len(self._ids) < 2 * self.length:
            raise SystemExit(f"the haystack needs {2 * self.length:,} tokens")

    def edits(self) -> Iterator[Figures]:
        reader = Reader(**reader_arguments(self.run, folder=None))
        first = reader.read(self._prompt(self._text(0, self.length)))
        edited = {name: self._prompt(text) for name, text in self._edited().items()}
        readings = {name: reader.read(ids) for name, ids in edited.items()}
        del reader
        for name, again in readings.items():
            yield {
                "edit": name,
                "seconds": again.seconds,
                "times_sooner": first.seconds / again.seconds,
                "logits_differ_by": difference(again, in_a_new_process(self.run, edited[name])),
            }

    def folder(self) -> Iterator[Figures]:
        ids = self._prompt(self._text(0, self.length))
        with tempfile.TemporaryDirectory() as folder:
            first, again = (in_a_new_process(self.run, ids, folder=folder) for _ in range(2))
        yield {
            "seconds": again.seconds,
            "times_sooner": first.seconds / again.seconds,
            "logits_differ_by": difference(first, again),
        }

    def probes(self) -> Iterator[Figures]:
        reader = Reader(**reader_arguments(self.run, folder=None))
        length = self.length // 2
        seconds = []
        for number in range(PROBES):
            place = length * (2 * number + 1) // (2 * PROBES)
            fact = f" Locker {number} opens with the code {7919 * (number + 2)}. "
            text = self._text(0, place) + fact + self._text(place, length)
            seconds.append(reader.read(self._prompt(text, f"\n\nWhich code opens locker {number}?")).seconds)
        yield {"seconds": sum(seconds), "times_one_probe": sum(seconds) / seconds[0]}

    def agent(self) -> Iterator[Figures]:
        model = load_stock_model(self.run)
        model.model.layers = model.model.layers[:1]
        model.config.num_hidden_layers = 1
        store = inf_llm.PieceStore()
        searcher = inf_llm.GreedySearch(
            inf_llm.patch_hf(model, tokenizer=self._tokenizer, pieces=store, **self.run.settings), self._tokenizer
        )
        prompts = [encode_chat(self._tokenizer, self._history(turn)) for turn in range(TURNS)]
        for ids in prompts:
            searcher.prefill(input_ids=ids)
        total = sum(map(len, prompts))
        without = total - sum(map(common_start, prompts, prompts[1:]))
        read = total - store.tokens_reused
        yield {"last_prompt": len(prompts[-1]), "read": read, "with_prefixes_alone": without, "share": read / without}

    def cost(self) -> Iterator[Figures]:
        config = resolve_settings(self.run)
        markup = markup_of(self._tokenizer)

        def prompts(ids: list[int]) -> dict[bytes, int]:
            return {piece.digest(ids): len(piece.prompt(ids)) for piece in pieces_of(ids, markup, config)}

        ids = self._ids[: self.length]
        known = prompts(ids)
        places = range(self.length // 200, self.length, self.length // 100)
        edited = (prompts([*ids[:place], ids[0], ids[1], *ids[place + 1 :]]) for place in places)
        yield {
            "mean_piece": len(ids) / len(known),
            "read_for_each_token": sum(known.values()) / len(ids),
            "read_for_a_changed_word": statistics.mean(sum(own[key] for key in own.keys() - known) for own in edited),
        }

    def first_reading(self, checkout: Path) -> Iterator[Figures]:
        ids = self._prompt(self._text(0, self.length // 4))
        pairs = [
            (in_a_new_process(self.run, ids, folder=None), in_a_new_process(self.run, ids, checkout)) for _ in range(2)
        ]
        yield {"times_the_others_time": sum(ours.seconds for ours, _ in pairs) / sum(it.seconds for _, it in pairs)}

    def _edited(self) -> dict[str, str]:
        length = self.length
        middle = length // 2
        cut = length // 3
        a, b, size = length // 4, length * 5 // 8, length // 8
        swapped = [(0, a), (b, b + size), (a + size, b), (a, a + size), (b + size, length)]
        return {
            "a new first line": "Today is a Tuesday.\n" + self._text(0, length),
            "a changed word": self._text(0, middle) + " marmalade" + self._text(middle + 1, length),
            "a part cut out": self._text(0, cut) + self._text(cut + length // 32, length),
            "two parts swapped": "".join(self._text(*part) for part in swapped),
        }

    def _history(self, last_turn: int) -> list[dict[str, str]]:
        """In each turn it opens a file, which it keeps, and runs a search, whose result it later prunes."""
        size = self.length // (TURNS + PRUNED_AFTER // 2)
        rules = self._text(2 * self.length - size // 2, 2 * self.length)
        messages = [("system", f"The time is 09:{last_turn:02}.\n{rules}"), ("user", "Read the files, and report.")]
        for turn in range(last_turn + 1):
            start = turn * size * 3 // 2
            found = self._text(start + size, start + size * 3 // 2) if last_turn - turn < PRUNED_AFTER else "(pruned)"
            messages += [("assistant", f"open(file={turn})"), ("user", self._text(start, start + size))]
            messages += [("assistant", f"search(page={turn})"), ("user", found)]
        return [{"role": role, "content": content} for role, content in messages]

    def _text(self, start: int, stop: int) -> str:
        return self._tokenizer.decode(self._ids[start:stop])

    def _prompt(self, text: str, question: str = QUESTION) -> list[int]:
        return encode_chat(self._tokenizer, [{"role": "user", "content": text + question}])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--haystack", type=Path, required=True, metavar="FILE")
    parser.add_argument("--length", type=int, default=65_536, help="in tokens (default: %(default)s)")
    parser.add_argument("--against", type=Path, metavar="DIR")
    add_model_arguments(parser, "reuse")
    args = parser.parse_intermixed_args()
    run = load_run_config(args.config, [word for word in args.overrides if "=" in word])
    measures = Measures(run, read_text(args.haystack), args.length)
    cases = {name: getattr(measures, name) for name in ("edits", "folder", "probes", "agent", "cost")}
    if args.against:
        cases = {"first_reading": lambda: measures.first_reading(args.against.resolve())}
    for name in [word for word in args.overrides if "=" not in word] or cases:
        for figures in cases[name]():
            rounded = {key: float(f"{x:.3g}") if isinstance(x, float) else x for key, x in figures.items()}
            write_record(args.out, run, torch.device("cpu"), {"case": name, "length": args.length} | rounded)


if __name__ == "__main__":
    main()
