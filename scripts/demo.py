"""Answers from a text that is longer than the model's trained window, edits the text, and answers again."""

import random
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from inf_llm import GreedySearch, PieceStore, patch_hf
from inf_llm.cli.terminal import say
from inf_llm.display.progress import ProgressBar
from inf_llm.hf.heads.filler import filler_sentences

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACT = "The name of the harbour master's cat is {}."
QUESTION = "What is the name of the harbour master's cat?"


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    pieces = PieceStore()
    searcher = GreedySearch(patch_hf(model, budget=2112, tokenizer=tokenizer, pieces=pieces), tokenizer)
    sentences = filler_sentences(random.Random(0))
    story = [next(sentences) for _ in range(1500)]

    def ask(name: str) -> None:
        text = " ".join([*story[:150], FACT.format(name), *story[150:]])
        say(f"\nA text of {len(tokenizer.encode(text, verbose=False)):,} tokens says early on: {FACT.format(name)}")
        began = time.monotonic()
        with ProgressBar(pieces=pieces) as progress:
            chat = [{"role": "user", "content": f"{text}\n\n{QUESTION}"}]
            (answer,) = searcher.generate([chat], max_new_tokens=32, progress=progress)
        say(f"{QUESTION}\n{answer} ({time.monotonic() - began:.0f} s)")

    say(f"{MODEL} was trained on {model.config.max_position_embeddings:,} tokens.")
    ask("Marzipan")
    say("\nNow we change that one word. Only the pieces around it, and the text's end, are read again.")
    ask("Pumpernickel")


if __name__ == "__main__":
    main()
