"""What 8-bit and 4-bit weights lose against fp32.

    python benchmark/quantization.py xquad.en.json [--config smollm3] [--paragraphs 12]

The file is as question_sets.py says. Each paragraph is followed by its questions and their labelled answers. The KL
divergence is the mean over all of those tokens. An answer is right if each of its tokens is the model's first choice.
"""

import argparse
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from question_sets import read_texts
from records import add_output_argument, write_record
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from inf_llm.apps.loading.models import load_stock_model, load_tokenizer
from inf_llm.hf.text.tokens import encode_text
from inf_llm.run_config import RunConfig, load_run_config


class Quiz(NamedTuple):
    ids: list[int]
    answers: list[slice]


def quizzes(path: Path, tokenizer: PreTrainedTokenizerBase) -> Iterator[Quiz]:
    text, questions = next(read_texts(path, 120_000))
    for line in re.finditer(".+", text):
        quiz = Quiz(encode_text(tokenizer, line[0]), [])
        for each in questions:
            if all(line.start() <= start and end <= line.end() for start, end in each.evidence):
                quiz.ids.extend(encode_text(tokenizer, f"\n\nQuestion: {each.question}\nAnswer:"))
                start = len(quiz.ids)
                quiz.ids.extend(encode_text(tokenizer, f" {each.answers[0]}"))
                quiz.answers.append(slice(start, len(quiz.ids)))
        if quiz.answers:
            yield quiz


@torch.no_grad()
def logprobs(run: RunConfig, chosen: Sequence[Quiz]) -> Iterator[Tensor]:
    model = load_stock_model(run)
    for quiz in chosen:
        yield model(torch.tensor([quiz.ids[:-1]], device=model.device)).logits[0].log_softmax(-1).cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--config", default="smollm3")
    parser.add_argument("--paragraphs", type=int, default=12)
    add_output_argument(parser, "quantization")
    args = parser.parse_args()
    run = replace(load_run_config(args.config), dtype="float32", device="cpu")
    chosen = random.Random(0).sample(list(quizzes(args.file, load_tokenizer(run))), args.paragraphs)
    exact = list(logprobs(replace(run, quantization=None), chosen))
    for kind in (None, "int8", "int4"):
        results = logprobs(replace(run, quantization=kind), chosen) if kind else exact
        divergences, agreements, rights = [], [], []
        for quiz, own, reference in zip(chosen, results, exact, strict=True):
            divergences += (reference.exp() * (reference - own)).sum(-1).tolist()
            agreements += (own.argmax(-1) == reference.argmax(-1)).tolist()
            choices = [quiz.ids[0], *own.argmax(-1).tolist()]
            rights += [choices[answer] == quiz.ids[answer] for answer in quiz.answers]
        figures = {
            "weights": kind or "float32",
            "tokens": len(divergences),
            "kl": round(sum(divergences) / len(divergences), 4),
            "same_first_choice": round(sum(agreements) / len(agreements), 3),
            "right": f"{sum(rights)} of {len(rights)}",
        }
        write_record(args.out, run, torch.device("cpu"), figures)


if __name__ == "__main__":
    main()
