"""inf-llm grade."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..apps.evaluation.grading import Graded, grade, write_result
from ..apps.evaluation.plugins import run_plugins
from ..apps.evaluation.report import Runs
from ..apps.evaluation.tables import scores_table
from .options import add_plugin_argument
from .terminal import note, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="predictions, ours or an official harness's")
    add_grading_arguments(parser)


def add_grading_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--e", action="store_true", help="by LongBench-E's length buckets")
    parser.add_argument("--metric", metavar="NAME", help="for files that are named after no known task")
    parser.add_argument("--group-by", metavar="FIELD", help="also score the records by their value of this field")
    add_plugin_argument(parser)


def run(args: argparse.Namespace) -> None:
    run_plugins(args.plugin)
    results = grade(args.folder, args.e, args.metric, args.group_by)
    require_groups({"": results})
    write_result(args.folder, results)
    print_scores(results)


def print_scores(results: dict[str, Graded]) -> None:
    say(scores_table({"score [95% interval]": results}), end="")
    for name, graded in results.items():
        if len(graded.scores) < graded.expected:
            note(f"{name} is unfinished: its score covers {len(graded.scores)} of {graded.expected} records")


def require_groups(runs: Runs) -> None:
    grouped = [graded for results in runs.values() for graded in results.values() if graded.group_by]
    if grouped and not any(graded.groups for graded in grouped):
        raise ValueError(f"no prediction has a field `{grouped[0].group_by}` to group by")
