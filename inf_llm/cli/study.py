"""inf-llm study."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..apps.evaluation.plugins import Plugin, run_plugins
from ..apps.evaluation.report import Report
from ..apps.evaluation.study import Study
from ..apps.evaluation.tables import markdown
from .comparison import Comparison, exit_status
from .options import add_piece_arguments, add_sharding_arguments, piece_store, shard_of
from .terminal import note, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Overrides such as limit=5, out=runs/trial or model.dtype=bfloat16 change the file's keys."
    parser.add_argument("file", type=Path, metavar="FILE", help="YAML that names the arms, the tasks and the baseline")
    add_piece_arguments(parser)
    add_sharding_arguments(parser)
    parser.set_defaults(overrides=[])


def run(args: argparse.Namespace) -> int:
    study = Study.read(args.file, args.overrides)
    comparison = Comparison(study.out, study.arms(run_own_plugins(study)), study.choices(), study.batch_size)
    results = comparison.run(shard_of(args, comparison.loading), lambda: piece_store(args))
    if results is None:
        return 0
    say(markdown(Report.of(results, study.baseline)), end="")
    note(f"for the table and the figures, run: {' '.join(['inf-llm report', str(args.file), *args.overrides])}")
    return exit_status(results)


def run_own_plugins(study: Study) -> list[Plugin]:
    for path in study.plugins:
        note(f"running the study's plugin {path}")
    return run_plugins(study.plugins)
