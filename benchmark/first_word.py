"""How long `inf-llm ask` keeps someone waiting, in a new process that has no calibration or index at hand.

    python benchmark/first_word.py FOLDER "A question?" [--config smollm3]

The time to the first word leaves out the loading of the model. It is set against the same model reading 1,000 tokens.
"""

import argparse
import os
import tempfile
import time
from typing import Any
from unittest.mock import patch

import psutil

from inf_llm import cli
from inf_llm.cli import ask


class Stopwatch:
    """Seconds from the start of the process to each event."""

    def __init__(self) -> None:
        self.times: dict[str, float] = {}
        self.model: Any = None
        self.asker: Any = None
        self._load = ask._Asker._model

    def note(self, event: str) -> None:
        self.times.setdefault(event, time.time() - psutil.Process().create_time())

    def load(self, asker: Any) -> Any:
        self.note("loading")
        self.asker, self.model = asker, self._load(asker)
        self.note("loaded")
        return self.model

    def say(self, text: str = "", end: str = "\n") -> None:
        if text.strip():
            self.note("first word")
        print(text, end=end, flush=True)


def figures_of(watch: Stopwatch) -> dict[str, float]:
    """It imports late, since the command's own imports are part of the wait."""
    from records import seconds

    from inf_llm import GreedySearch
    from inf_llm.system.machine import peak_memory

    peak = peak_memory()["peak_host_bytes"]
    weights = sum(getattr(weight, "packed", weight).nbytes for weight in watch.model.parameters())
    searcher = GreedySearch(watch.model, watch.asker.tokenizer)
    reading = seconds(lambda: searcher.prefill(input_ids=list(range(1000, 2000))))
    waited = watch.times["first word"] - (watch.times["loaded"] - watch.times["loading"])
    return {
        "seconds_to_the_best_lines": watch.times["loading"],
        "seconds_to_the_first_word": waited,
        "times_reading_1000_tokens": waited / reading,
        "gb_beyond_the_weights": (peak - weights) / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("question")
    parser.add_argument("--config", default="smollm3")
    args = parser.parse_args()
    watch = Stopwatch()
    with (
        tempfile.TemporaryDirectory() as empty,
        patch.dict(os.environ, INF_LLM_CACHE=empty),
        patch.object(ask._Asker, "_model", lambda asker: watch.load(asker)),
        patch.object(ask, "say", watch.say),
    ):
        if status := cli.main(["ask", args.folder, args.question, "--config", args.config]):
            raise SystemExit(status)
    print({name: round(figure, 2) for name, figure in figures_of(watch).items()})


if __name__ == "__main__":
    main()
