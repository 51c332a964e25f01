"""inf-llm report."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..apps.evaluation import tables
from ..apps.evaluation.grading import grade
from ..apps.evaluation.plots import draw_all
from ..apps.evaluation.plugins import run_plugins
from ..apps.evaluation.report import Report, tasks_of
from ..apps.evaluation.study import Study
from ..settings.checks import reject_unknown
from ..storage.files import write_text
from .grade import add_grading_arguments, require_groups
from .study import run_own_plugins
from .terminal import note, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", metavar="DIR", help="runs, the folder of a sweep, or a study's file and its overrides")
    add("--out", type=Path, default=Path("report"), metavar="DIR", help="(default: %(default)s)")
    add("--baseline", metavar="NAME", help="the run that the others are set against (default: the first)")
    add("--label", nargs=2, action="append", default=[], metavar=("NAME", "LABEL"), help="for a run or a task")
    add_grading_arguments(parser)


def run(args: argparse.Namespace) -> None:
    run_plugins(args.plugin)
    first = Path(args.folders[0])
    report = _of_a_study(first, args) if first.suffix.lower() in (".yaml", ".yml") else _of_folders(args)
    require_groups(report.runs)
    reject_unknown(dict(args.label), [*report.runs, *tasks_of(report.runs)], "run or task")
    texts = {
        "report.md": tables.markdown(report),
        "report.csv": _for_excel(tables.csv(report)),
        "records.csv": _for_excel(tables.records_csv(report)),
        "report.tex": tables.latex(report),
    }
    if report.differing_settings():
        texts["settings.tex"] = tables.settings_latex(report)
    say(texts["report.md"], end="")
    for name, text in texts.items():
        write_text(args.out / name, text)
    for path in [*(args.out / name for name in texts), *draw_all(report, args.out)]:
        note(f"wrote {path}")


def _for_excel(table: str) -> str:
    return table if table.isascii() else "\ufeff" + table


def _of_a_study(path: Path, args: argparse.Namespace) -> Report:
    study = Study.read(path, args.folders[1:])
    run_own_plugins(study)
    baseline = args.baseline or study.baseline
    reject_unknown([baseline], study.arm_entries, "arm")
    runs = {}
    for name in study.arm_entries:
        folder = study.out / name
        results = grade(folder, args.e, args.metric, args.group_by or study.group_by) if folder.exists() else {}
        runs[name] = {task: results[task] for task in study.task_names if task in results}
    return Report.of(runs, baseline, study.labels | dict(args.label))


def _of_folders(args: argparse.Namespace) -> Report:
    folders = [run for name in args.folders for run in _runs_in(Path(name))]
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = list(map(str, folders))
    if args.baseline:
        reject_unknown([args.baseline], names, "run")
    ordered = sorted(zip(names, folders, strict=True), key=lambda pair: pair[0] != args.baseline)
    runs = {name: grade(folder, args.e, args.metric, args.group_by) for name, folder in ordered}
    return Report.of(runs, args.baseline, dict(args.label))


def _runs_in(folder: Path) -> list[Path]:
    if (folder / "manifest.json").exists() or any(folder.glob("*.jsonl")):
        return [folder]
    return sorted(path.parent for path in folder.glob("*/manifest.json")) or [folder]
