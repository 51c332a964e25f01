"""inf-llm eval."""

from __future__ import annotations

import argparse
import functools
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..evaluation.plan import Choices, assign, choose_tasks
from ..evaluation.tasks import METRICS
from ..storage.run_folder import RunFolder
from .grade import grade_and_print
from .options import add_model_arguments, at_least, run_config
from .terminal import note, token_progress

_METHODS = ("attention", "document", "bm25")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = {"type": at_least(1), "metavar": "N"}
    add: Any = parser.add_argument
    add("--out", required=True, type=Path, metavar="DIR", help="the run's folder; an unfinished run is resumed")
    add(
        "--tasks",
        type=_names,
        default=(),
        metavar="A,B",
        help="tasks, or longbench, infinitebench, probes (default: all in --data)",
    )
    add("--data", type=Path, metavar="PATH", help="a file, folder or zip (default: the hub)")
    add("--e", action="store_true", help="LongBench-E, graded by length")
    add("--limit", **count, help="the first N records of each task; for probes, N at each length (default: all; 5)")
    add("--batch-size", **count, default=1, help="(default: %(default)s)")
    add("--prompts", metavar="FILE|official", help="a set of templates; only the official ones compare with papers")
    add("--template", metavar="TEXT|FILE", help="one template, with {context} and {input}")
    add("--metric", choices=METRICS, metavar="NAME", help=", ".join(METRICS))
    add("--max-new-tokens", **count, help="(default: the task's)")
    add("--no-chat", action="store_true", help="use no chat template, as for a base model")
    add(
        "--method",
        choices=_METHODS,
        default="attention",
        help="read the whole context (the default), or passages that a Document or BM25 finds",
    )
    add("--verbose", action="store_true", help="print each prediction")
    add = parser.add_argument_group("probes and perplexity").add_argument
    add("--lengths", type=_lengths, default=Choices.lengths, metavar="N,N", help="in tokens (default: 4096,16384)")
    add("--haystack", type=Path, metavar="FILE", help="your own text, instead of generated filler")
    add("--seed", type=int, default=0)
    add = parser.add_argument_group("sharding", "torchrun and accelerate launch set these.").add_argument
    add("--rank", type=at_least(0), default=os.environ.get("RANK", "0"))
    add("--world-size", **count, default=os.environ.get("WORLD_SIZE", "1"))
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    config = run_config(args)
    if args.rank >= args.world_size:
        raise ValueError(f"--rank {args.rank} must be below --world-size {args.world_size}")

    @functools.cache
    def tokenizer() -> Any:
        from ..hf.loading import load_tokenizer

        return load_tokenizer(config)

    def count_tokens(text: str) -> int:
        from ..hf.tokens import encode_text

        return len(encode_text(tokenizer(), text))

    choices = Choices(**{field.name: getattr(args, field.name) for field in fields(Choices)})
    assignments = [assign(task, choices, count_tokens) for task in choose_tasks(choices)]
    for work in assignments if args.method != "attention" else ():
        if not all(sample.slots.get("input", "").strip() for sample in work.samples):
            raise ValueError(
                f"--method {args.method} looks passages up by a question, and {work.task.name} has records with none"
            )

    from ..evaluation.execution import Evaluation
    from ..generation.prompts import require_chat_template

    if any(work.task.chat for work in assignments):
        require_chat_template(tokenizer())
    evaluation = Evaluation(
        folder=RunFolder(args.out),
        assignments=assignments,
        run=config,
        tokenizer=tokenizer(),
        method=args.method,
        e_split=args.e,
        batch_size=args.batch_size,
        rank=args.rank,
        world_size=args.world_size,
    )

    def show(task: str, line: dict[str, Any]) -> None:
        if line.get("error"):
            note(f"{task}, record {line['index'] + 1} failed: {line['error']}")
        elif args.verbose and "pred" in line:
            note(f"{task}, record {line['index'] + 1}: {line['pred']!r}, expected {line['answers']}")

    with token_progress(f"rank {args.rank}" if args.world_size > 1 else "evaluating", delay=1) as progress:
        is_complete = evaluation.execute(progress, show)
    if not is_complete:
        note(f"rank {args.rank} is done; the last process to finish merges and grades")
        return 0
    return int(any(graded.count("error") for graded in grade_and_print(args.out).values()))


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _lengths(text: str) -> list[int]:
    lengths = sorted(set(map(at_least(2), text.split(","))))
    if lengths[-1] > 2**24:
        raise argparse.ArgumentTypeError(f"the limit is {2**24:,} tokens")
    return lengths
