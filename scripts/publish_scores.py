"""Copies a study's results without the words of its data, which may not be yours to pass on.

    python scripts/publish_scores.py runs/questions studies/results/questions

Each record keeps its score, so the copy gives the same report, and an unfinished study can go on from it.
"""

import argparse
import shutil
from pathlib import Path

from inf_llm.apps.runs.run_folder import RunFolder
from inf_llm.storage.files import write_text
from inf_llm.storage.json_files import Json, json_line

# All other fields may quote the data: a reply does, and a record of the user's can bring fields of any name.
KEPT = """index prompts score set length depth token_length truncated finish_reason read_by sources evidence_seen
    loss loss_by_position""".split()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path, help="the folder of its arms")
    parser.add_argument("copy", type=Path)
    args = parser.parse_args()
    arms = sorted(manifest.parent for manifest in args.study.glob("*/manifest.json"))
    if not arms:
        parser.error(f"{args.study} has no folders of arms")
    if args.copy.resolve() == args.study.resolve():
        parser.error("the copy needs a folder of its own, or the replies would be lost")
    for arm in arms:
        publish(RunFolder(arm), args.copy / arm.name)


def publish(run: RunFolder, copy: Path) -> None:
    copy.mkdir(parents=True, exist_ok=True)
    shutil.copy(run.path / "manifest.json", copy)
    generated = generated_tasks(run.manifest() or {})
    for task in run.tasks():
        lines = run.predictions(task).lines().values()
        if lines:
            shown = lines if task in generated else map(without_words, lines)
            write_text(copy / f"{task}.jsonl", "".join(map(json_line, shown)))


def generated_tasks(manifest: Json) -> set[str]:
    """The probes that read no file. Their words are all our own."""
    return {
        task
        for process in manifest["processes"]
        for task, choices in process.get("recipe", {}).get("choices", {}).items()
        if manifest["tasks"][task]["suite"] == "probes" and not (choices["data"] or choices["haystack"])
    }


def without_words(line: Json) -> Json:
    failure = {"error": "it failed"} if line.get("error") else {}
    return {name: line[name] for name in KEPT if name in line} | failure


if __name__ == "__main__":
    main()
