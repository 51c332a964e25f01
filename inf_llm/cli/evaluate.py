"""inf-llm eval."""

from __future__ import annotations

import argparse
import functools
import re
from collections.abc import Iterator
from dataclasses import fields
from itertools import product
from pathlib import Path
from typing import Any

from ..config import reject_unknown
from ..display.progress import ProgressBar
from ..evaluation.plan import METHODS, Choices, Variant, assign, choose_tasks
from ..evaluation.tasks import METRICS
from ..storage.run_folder import RunFolder
from .grade import grade_and_print
from .options import add_model_arguments, add_sharding_arguments, at_least, run_config, shard_of
from .terminal import note, say

_MAX_RUNS = 1000
_SHARED = ("path", "tokenizer_path", "dtype", "quantization", "device", "tp_size", "chat_template", "trust_remote_code")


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
        choices=METHODS,
        default="attention",
        help="read the whole context (the default), or passages that a Document or BM25 finds",
    )
    add("--max-source-chars", **count, help="of those passages (default: what fills attention's budget)")
    add(
        "--sweep",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="a run for each value of a config key, of method, max_source_chars or config; repeat it for a grid",
    )
    add("--verbose", action="store_true", help="print each prediction")
    add = parser.add_argument_group("probes and perplexity").add_argument
    add("--lengths", type=_lengths, default=Choices.lengths, metavar="N,N", help="in tokens (default: 4096,16384)")
    add("--haystack", type=Path, metavar="FILE", help="your own text, instead of generated filler")
    add("--seed", type=int, default=0)
    add_sharding_arguments(parser)
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    variants = dict(_variants(args))
    config = next(iter(variants.values())).run
    shard = shard_of(args, config)
    for name in (
        name for name in _SHARED for each in variants.values() if getattr(each.run, name) != getattr(config, name)
    ):
        raise ValueError(f"a sweep loads one model, so model.{name} must be the same in all its runs")
    if all(each.method == "attention" and each.max_source_chars for each in variants.values()):
        raise ValueError("--max-source-chars needs the method document or bm25")

    @functools.cache
    def tokenizer() -> Any:
        from ..hf.loading import load_tokenizer

        return load_tokenizer(config)

    def count_tokens(text: str) -> int:
        from ..hf.text.tokens import encode_text

        return len(encode_text(tokenizer(), text))

    choices = Choices(**{field.name: getattr(args, field.name) for field in fields(Choices)})
    assignments = [assign(task, choices, count_tokens) for task in choose_tasks(choices)]
    for variant in variants.values():
        variant.check(assignments, choices)

    from ..evaluation.execution import Evaluation, Share
    from ..evaluation.grading import grade, write_result
    from ..evaluation.report import Report
    from ..hf.text.chat_template import require_chat_template

    if any(work.task.chat for work in assignments):
        require_chat_template(tokenizer())
    share = Share(config, tokenizer(), args.batch_size, shard)
    runs = {
        name: Evaluation(RunFolder(args.out / name), assignments, each, share, args.e)
        for name, each in variants.items()
    }

    def show(task: str, line: dict[str, Any]) -> None:
        if line.get("error"):
            note(f"{task}, record {line['index'] + 1} failed: {line['error']}")
        elif args.verbose and "pred" in line:
            note(f"{task}, record {line['index'] + 1}: {line['pred']!r}, expected {line['answers']}")

    if not shard.writes:
        for evaluation in runs.values():
            evaluation.accompany()
        return 0
    for name, evaluation in runs.items():
        with ProgressBar(name or (f"rank {args.rank}" if args.world_size > 1 else "evaluating"), delay=1) as progress:
            evaluation.execute(progress, show)
    if not all([evaluation.merge() for evaluation in runs.values()]):
        note(f"rank {args.rank} is done; the last process to finish merges and grades")
        return 0
    results = {name: grade(args.out / name) if args.sweep else grade_and_print(args.out) for name in runs}
    if args.sweep:
        for name, graded in results.items():
            write_result(args.out / name, graded)
        say(Report.of(results).markdown(), end="")
    return int(any(graded.count("error") for each in results.values() for graded in each.values()))


def _variants(args: argparse.Namespace) -> Iterator[tuple[str, Variant]]:
    """Each with the name of its folder, which is "" if there is no sweep."""
    axes: dict[str, list[str]] = {}
    for key, _, values in (text.partition("=") for text in args.sweep):
        if key in axes or not _names(values):
            raise ValueError(f"--sweep takes KEY=A,B, once for each key, not {key}={values}")
        axes[key] = _names(values)
    names = set()
    for count, values in enumerate(product(*axes.values())):
        point = dict(zip(axes, values, strict=True))
        name = ",".join(f"{key.removeprefix('model.')}={value}" for key, value in point.items())
        names.add(name := re.sub(r"[^\w.,=+-]", "_", name))
        if not count < len(names) <= _MAX_RUNS:
            raise ValueError(f"a sweep has at most {_MAX_RUNS:,} runs, each with a name of its own; {name} breaks that")
        method, chars = point.pop("method", args.method), point.pop("max_source_chars", args.max_source_chars)
        reject_unknown([method], METHODS, "method")
        if chars is not None and not (str(chars).isdecimal() and int(chars)):
            raise ValueError(f"max_source_chars must be a whole number of at least 1, not {chars!r}")
        source = point.pop("config", None)
        config = run_config(args, [f"{key}={value}" for key, value in point.items()], source)
        yield name, Variant(config, method, None if chars is None else int(chars))


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _lengths(text: str) -> list[int]:
    lengths = sorted(set(map(at_least(2), text.split(","))))
    if lengths[-1] > 2**24:
        raise argparse.ArgumentTypeError(f"the limit is {2**24:,} tokens")
    return lengths
