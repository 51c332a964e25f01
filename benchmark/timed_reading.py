"""Times the reading of one prompt, for reuse.py. It uses only public names, so it runs on any checkout of inf_llm.

As a program, it takes a Reader's arguments and the `ids` as JSON on its standard input, and prints the Reading.
"""

import json
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from transformers import AutoModelForCausalLM, AutoTokenizer

import inf_llm


class Reading(NamedTuple):
    seconds: float
    logits: list[float]


class Reader:
    """A patched model that has compiled its kernels and found its heads. `store` has a PieceStore's arguments."""

    def __init__(self, path: str, dtype: str, settings: Mapping[str, object], store: Mapping[str, object]) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(path)
        self._model = AutoModelForCausalLM.from_pretrained(path, dtype=dtype)
        inf_llm.patch_hf(self._model, tokenizer=self._tokenizer, **{**settings, "reread": 64})
        self.read(list(range(10, inf_llm.patch_settings(self._model).budget + 300)))
        pieces = {"pieces": inf_llm.PieceStore(**store)} if store else {}
        inf_llm.patch_hf(self._model, tokenizer=self._tokenizer, **pieces, **settings)

    def read(self, ids: Sequence[int]) -> Reading:
        began = time.perf_counter()
        logits = inf_llm.GreedySearch(self._model, self._tokenizer).prefill(input_ids=ids).logits.tolist()
        return Reading(time.perf_counter() - began, logits)


if __name__ == "__main__":
    arguments = json.load(sys.stdin)
    ids = arguments.pop("ids")
    print(json.dumps(Reader(**arguments).read(ids)))
