"""The scores that the repository publishes, and the script that takes the data's words out of them."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from test_study import lines_of, report, write

from inf_llm.apps.evaluation.grading import grade
from inf_llm.apps.evaluation.plots import _draw_needles
from inf_llm.cli import main

ROOT = Path(__file__).parents[1]
STUDY = r"""
model: {path: MODEL, budget: 128}
arms:
  short: {model: {type: origin}, max_len: 350}
  window: {model: {type: stream-llm}}
max_new_tokens: 2
tasks:
  quiz: {data: quiz.jsonl, template: "{context}\n{input}", metric: f1}
  probe_passkey: {lengths: [300, 500], limit: 2}
"""
QUIZ = [dict(context="Some text.", input="Is it private?", answers=[f"private {n}"], topic="private") for n in range(3)]


@pytest.fixture
def study(model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("quiz.jsonl", QUIZ)
    Path("trial.yaml").write_text(STUDY.replace("MODEL", model_dir))
    main(["study", "trial.yaml"])
    for arm, right in (("short", {0}), ("window", {0, 2})):  # A random model would score 0 on all.
        lines = lines_of(f"runs/trial/{arm}/quiz.jsonl")
        for number in right:
            lines[number] |= {"pred": lines[number]["answers"][0], "score": 1.0}
        write(f"runs/trial/{arm}/quiz.jsonl", lines)


@pytest.fixture
def publish(monkeypatch):
    def run(*folders):
        monkeypatch.setattr(sys, "argv", ["publish_scores.py", *folders])
        runpy.run_path(str(ROOT / "scripts/publish_scores.py"), run_name="__main__")

    return run


def test_a_copy_has_none_of_the_datas_words_and_gives_the_same_report(study, publish):
    publish("runs/trial", "copy")
    assert not any("private" in path.read_text() for path in Path("copy").glob("*/*"))
    assert lines_of("copy/window/probe_passkey.jsonl") == lines_of("runs/trial/window/probe_passkey.jsonl")
    rows = report("trial.yaml", "out=copy")
    assert rows == report("trial.yaml")
    assert [row["score"] for row in rows if row["task"] == "quiz"] == ["33.33", "66.67"]
    with pytest.raises(SystemExit):
        publish("runs/trial", "runs/../runs/trial")
    assert "pred" in lines_of("runs/trial/window/quiz.jsonl")[0]


def test_an_unfinished_copy_is_paired_by_record_and_goes_on(study, publish):
    publish("runs/trial", "copy")
    write("copy/window/quiz.jsonl", lines_of("copy/window/quiz.jsonl")[1:])
    rows = report("trial.yaml", "out=copy")
    assert [row["score"] for row in rows if row["task"] == "quiz"] == ["0.0", "50.0"]

    main(["study", "trial.yaml", "out=copy"])
    assert ["pred" in line for line in lines_of("copy/window/quiz.jsonl")] == [True, False, False]
    assert {row["records"] for row in report("trial.yaml", "out=copy") if row["task"] == "quiz"} == {"3"}


@pytest.mark.parametrize("score", [50, -0.1, "1", None])
def test_a_score_with_no_reply_must_be_a_share(study, capsys, score):
    write("runs/trial/window/quiz.jsonl", [{"index": 0, "score": score}])
    assert main(["grade", "runs/trial/window"]) == 2
    assert "its score must be from 0 to 1" in capsys.readouterr().err


def test_a_needle_map_tells_a_text_that_was_too_long_from_a_wrong_answer(study):
    axes = Figure().add_subplot()
    _draw_needles(axes, grade(Path("runs/trial/short"))["probe_passkey"])
    assert {(text.get_position()[0], text.get_text()) for text in axes.texts} == {(0, "0"), (1, "failed")}


def test_a_needle_map_has_short_names_for_long_lengths():
    axes = Figure().add_subplot()
    _draw_needles(axes, grade(ROOT / "studies/results/passkey-granite/default")["probe_passkey"])
    assert [label.get_text() for label in axes.get_xticklabels()] == ["4K", "16K", "128K", "1M"]


def test_the_manuals_table_of_rulers_designs_is_that_of_the_published_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rebuilt = rebuilt_table("ruler")
    written = written_table("RULER's designs")
    assert len(written) == 15
    for name, scores in written.items():
        assert scores == pytest.approx(rebuilt[name], abs=0.051), name


@pytest.mark.parametrize(("name", "heading"), [("yarn", "Real questions, beside YaRN")])
def test_the_manuals_tables_of_real_questions_are_those_of_the_published_scores(name, heading, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, *rebuilt = rebuilt_table(name).values()  # The first row is the mean again.
    written = written_table(heading)
    assert len(written) == 7
    for (label, scores), expected in zip(written.items(), rebuilt, strict=False):
        assert scores == pytest.approx(expected, abs=0.051), label


def test_the_manuals_table_of_pass_keys_is_that_of_the_published_scores():
    runs = [f"passkey-{model}/{arm}" for model in ("granite", "smollm2") for arm in ("full", "default")]
    lines = [lines_of(ROOT / "studies/results" / run / "probe_passkey.jsonl") for run in runs]
    written = written_table("The pass key")
    for length, counts in zip((2**12, 2**14, 2**17, 2**20), written.values(), strict=True):
        ran = [[line["score"] for line in own if line["length"] == length and not line.get("error")] for own in lines]
        assert {len(scores) for scores in ran} <= {0, 5}
        assert counts == [sum(scores) for scores in ran if scores]


def rebuilt_table(name):
    report(str(ROOT / f"studies/{name}.yaml"), f"out={ROOT / 'studies/results' / name}")
    return first_numbers(Path("report/report.md").read_text())


def written_table(heading):
    return first_numbers((ROOT / "docs/quality.md").read_text().partition(f"### {heading}")[2])


def first_numbers(markdown):
    """For each row of its first table, the number that each cell starts with."""
    table = re.search(r"(^\|.*\n)+", markdown, re.MULTILINE)[0]
    rows = [line.strip("|").split("|") for line in table.splitlines()[2:]]
    starts = {name.strip(" *"): [re.match(r" ([-+]?[\d.]+) ", cell) for cell in cells] for name, *cells in rows}
    return {name: [float(start[1]) for start in own if start] for name, own in starts.items()}
