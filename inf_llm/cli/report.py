"""inf-llm report."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..evaluation.grading import grade
from ..evaluation.plots import draw_all
from ..evaluation.report import table
from ..storage.files import write_text
from .grade import add_grading_arguments
from .terminal import note, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    parser.add_argument("--out", type=Path, default=Path("report"), metavar="DIR", help="(default: %(default)s)")
    add_grading_arguments(parser)


def run(args: argparse.Namespace) -> None:
    names = [folder.resolve().name for folder in args.folders]
    if len(set(names)) < len(names):
        names = list(map(str, args.folders))
    runs = {name: grade(folder, args.e, args.metric) for name, folder in zip(names, args.folders, strict=True)}
    text = table(runs)
    say(text, end="")
    write_text(args.out / "report.md", text)
    for path in [args.out / "report.md", *draw_all(runs, args.out)]:
        note(f"wrote {path}")
