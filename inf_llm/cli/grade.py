"""inf-llm grade."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..evaluation.grading import Graded, grade, write_result
from ..evaluation.report import table
from ..evaluation.tasks import METRICS
from .terminal import note, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="predictions, ours or an official harness's")
    add_grading_arguments(parser)


def add_grading_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--e", action="store_true", help="by LongBench-E's length buckets")
    parser.add_argument(
        "--metric", choices=METRICS, metavar="NAME", help="for files that are named after no known task"
    )


def run(args: argparse.Namespace) -> None:
    grade_and_print(args.folder, args.e, args.metric)


def grade_and_print(folder: Path, e_split: bool = False, metric: str | None = None) -> dict[str, Graded]:
    results = grade(folder, e_split, metric)
    write_result(folder, results)
    say(table({"score [95% interval]": results}), end="")
    for name, graded in results.items():
        if len(graded.scores) < graded.expected:
            note(f"{name} is unfinished: its score covers {len(graded.scores)} of {graded.expected} records")
    return results
