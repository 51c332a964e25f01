"""inf-llm report."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..config import reject_unknown
from ..evaluation.grading import grade
from ..evaluation.plots import draw_all
from ..evaluation.report import Report
from ..storage.files import write_text
from .grade import add_grading_arguments
from .terminal import note, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="runs, or the folder of a sweep")
    parser.add_argument("--out", type=Path, default=Path("report"), metavar="DIR", help="(default: %(default)s)")
    parser.add_argument(
        "--baseline", metavar="NAME", help="the run that the others are set against (default: the first)"
    )
    add_grading_arguments(parser)


def run(args: argparse.Namespace) -> None:
    folders = [run for folder in args.folders for run in _runs_in(folder)]
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = list(map(str, folders))
    reject_unknown([baseline := args.baseline or names[0]], names, "run")
    ordered = sorted(zip(names, folders, strict=True), key=lambda pair: pair[0] != baseline)
    report = Report.of({name: grade(folder, args.e, args.metric) for name, folder in ordered})
    texts = {args.out / "report.md": report.markdown(), args.out / "report.tex": report.latex()}
    texts[args.out / "report.csv"] = "\ufeff" * (not (table := report.csv()).isascii()) + table  # Excel needs the mark.
    say(texts[args.out / "report.md"], end="")
    for path, text in texts.items():
        write_text(path, text)
    for path in [*texts, *draw_all(report, args.out)]:
        note(f"wrote {path}")


def _runs_in(folder: Path) -> list[Path]:
    is_run = (folder / "manifest.json").exists() or any(folder.glob("*.jsonl"))
    return [folder] if is_run else sorted(path.parent for path in folder.glob("*/manifest.json")) or [folder]
