"""inf-llm eval."""

from __future__ import annotations

import argparse
import re
from dataclasses import fields
from itertools import product
from pathlib import Path

from ..apps.evaluation.plan import METHODS, Arm, Choices
from ..apps.evaluation.plugins import run_plugins
from ..apps.evaluation.report import Report
from ..apps.evaluation.tables import markdown
from ..apps.evaluation.tasks import METRICS
from .comparison import Comparison, exit_status
from .grade import print_scores
from .options import (
    add_model_arguments,
    add_piece_arguments,
    add_sharding_arguments,
    at_least,
    piece_store,
    shard_of,
    varied_config,
)
from .terminal import say

_MAX_RUNS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = at_least(1)
    add = parser.add_argument
    add("--out", required=True, type=Path, metavar="DIR", help="the run's folder; an unfinished run is resumed")
    add(
        "--tasks",
        type=_names,
        default=(),
        metavar="A,B",
        help="tasks, or longbench, infinitebench, ruler, probes (default: all in --data)",
    )
    add("--data", type=Path, metavar="PATH", help="a file, folder or zip (default: the hub)")
    add("--e", action="store_true", help="LongBench-E, graded by length")
    add(
        "--limit",
        type=count,
        metavar="N",
        help="the first N records of each task; for probes, N at each length (default: all; 5)",
    )
    add("--batch-size", type=count, metavar="N", default=1, help="(default: %(default)s)")
    add("--prompts", metavar="FILE|official", help="a set of templates; only the official ones compare with papers")
    add("--template", type=_template, metavar="TEXT|FILE", help=r"with {context}, {input} or any field; \n ends a line")
    add("--fields", type=_pairs, default={}, metavar="OURS=YOURS,...", help="your names for context, input and answers")
    add("--metric", metavar="NAME", help=f"a plugin's, or {', '.join(METRICS)}")
    add("--max-new-tokens", type=count, metavar="N", help="(default: the task's)")
    add("--no-chat", action="store_true", help="use no chat template, as for a base model")
    add(
        "--method",
        choices=METHODS,
        default="attention",
        help="read the whole context (the default), or passages that a Document or BM25 finds",
    )
    add("--max-source-chars", type=count, metavar="N", help="of those passages (default: what fills the budget)")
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
    add("--questions", type=count, metavar="N", default=1, help="to ask of each text (default: %(default)s)")
    add("--seed", type=int, default=0)
    add_piece_arguments(parser)
    add_sharding_arguments(parser)
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    choices = Choices(**{field.name: getattr(args, field.name) for field in fields(Choices)})
    comparison = Comparison(args.out, _arms(args), [choices], args.batch_size, args.verbose)
    results = comparison.run(shard_of(args, comparison.loading), lambda: piece_store(args))
    if results is None:
        return 0
    if args.sweep:
        say(markdown(Report.of(results)), end="")
    else:
        print_scores(results[""])
    return exit_status(results)


def _arms(args: argparse.Namespace) -> dict[str, Arm]:
    """By the name of its folder, which is "" if there is no sweep."""
    axes = _axes(args.sweep)
    plugins = run_plugins(args.plugin)
    arms: dict[str, Arm] = {}
    for values in product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        name = ",".join(f"{key.removeprefix('model.')}={value}" for key, value in point.items())
        name = re.sub(r"[^\w.,=+-]", "_", name)
        if name in arms or len(arms) == _MAX_RUNS:
            raise ValueError(f"a sweep has at most {_MAX_RUNS:,} runs, each with a name of its own; {name} breaks that")
        method = point.pop("method", args.method)
        chars = point.pop("max_source_chars", args.max_source_chars)
        source = point.pop("config", args.config)
        config = varied_config(args, plugins, source, [f"{key}={value}" for key, value in point.items()])
        if chars is not None and not str(chars).isdecimal():
            raise ValueError(f"max_source_chars must be a whole number of at least 1, not {chars!r}")
        arms[name] = Arm(config, method, None if chars is None else int(chars))
    return arms


def _axes(sweeps: list[str]) -> dict[str, list[str]]:
    axes = {}
    for sweep in sweeps:
        key, _, values = sweep.partition("=")
        if key in axes or not _names(values):
            raise ValueError(f"--sweep takes KEY=A,B, once for each key, not {key}={values}")
        axes[key] = _names(values)
    return axes


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _pairs(text: str) -> dict[str, str]:
    return {ours: theirs for ours, _, theirs in (pair.partition("=") for pair in _names(text))}


def _template(text: str) -> str:
    r"""A shell hands \n over as two characters. \\n stands for those. A file's name stays as it is."""
    if "{" not in text:
        return text
    return re.sub(r"\\\\?n", lambda found: "\n" if len(found[0]) == 2 else r"\n", text)


def _lengths(text: str) -> list[int]:
    return sorted(set(map(at_least(2), text.split(","))))
