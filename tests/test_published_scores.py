"""The scores that the repository publishes, and the script that takes the data's words out of them."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import yaml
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


def test_the_manuals_table_of_rulers_designs_is_that_of_the_published_scores(rebuilt_table):
    rebuilt = rebuilt_table("ruler")
    written = written_table("RULER's designs")
    assert len(written) == 15
    for name, cells in written.items():
        assert_rounded(cells, rebuilt[name], name)


@pytest.mark.parametrize(
    ("name", "heading"), [("yarn", "Real questions, beside YaRN"), ("questions", "Real questions, beside BM25")]
)
def test_the_manuals_tables_of_real_questions_are_those_of_the_published_scores(name, heading, rebuilt_table):
    _, *rebuilt = rebuilt_table(name).values()  # The first row is the mean again.
    written = written_table(heading)
    assert len(written) == 7
    for (label, cells), expected in zip(written.items(), rebuilt, strict=False):
        assert_rounded(cells, expected, label)


def test_the_manuals_table_of_pass_keys_is_that_of_the_published_scores():
    runs = [pass_keys(model, arm) for model in ("granite", "smollm2") for arm in ("full", "default")]
    written = written_table("The pass key")
    for length, cells in zip((2**12, 2**14, 2**17, 2**20), written.values(), strict=True):
        ran = [own[length] for own in runs if length in own]
        assert {len(scores) for scores in ran} == {5}
        assert cells == [[sum(scores)] for scores in ran]


@pytest.mark.parametrize(
    ("row", "name", "baseline"),
    [(0, "ruler", "full"), (1, "ruler", "paper"), (2, "yarn", "yarn"), (3, "questions", "bm25")],
)
def test_the_readmes_comparisons_are_those_of_the_published_scores(row, name, baseline, rebuilt_table):
    rebuilt = rebuilt_table(name, "--baseline", baseline)
    arms = list(yaml.safe_load((ROOT / f"studies/{name}.yaml").read_text())["arms"])
    means = dict(zip(arms, rebuilt["Mean"], strict=True))
    differences = dict(zip((arm for arm in arms if arm != baseline), rebuilt["Difference"], strict=True))
    assert_rounded(headlines()[row], [means["default"], means[baseline], differences["default"]], name)


def test_the_readmes_pass_keys_are_those_of_the_published_scores():
    inside, stock, past = [], [], []
    for model in ("granite", "smollm2"):
        full = pass_keys(model, "full")
        for length, scores in pass_keys(model, "default").items():
            (inside if length in full else past).extend(scores)
            stock += full.get(length, [])
    assert headlines()[-2:] == [[[sum(inside), len(inside)], [sum(stock)]], [[sum(past), len(past)]]]


@pytest.fixture
def rebuilt_table(tmp_path, monkeypatch):
    def rebuild(name, *options):
        report(str(ROOT / f"studies/{name}.yaml"), f"out={ROOT / 'studies/results' / name}", *options)
        return {label: figures(cells) for label, *cells in first_table(Path("report/report.md").read_text())}

    monkeypatch.chdir(tmp_path)
    return rebuild


def written_table(heading):
    section = (ROOT / "docs/quality.md").read_text().partition(f"### {heading}")[2]
    return {label: figures(cells) for label, *cells in first_table(section)}


def headlines():
    """For each row of the README's table: our score, the other's, and the difference."""
    section = (ROOT / "README.md").read_text().partition("## Measured")[2]
    return [figures(row[2:]) for row in first_table(section)]


def pass_keys(model, arm):
    """The scores at each length that the arm could read."""
    scores = {}
    for line in lines_of(ROOT / f"studies/results/passkey-{model}/{arm}/probe_passkey.jsonl"):
        if not line.get("error"):
            scores.setdefault(line["length"], []).append(line["score"])
    return scores


def first_table(markdown):
    table = re.search(r"(^\|.*\n)+", markdown, re.MULTILINE)[0]
    return [[cell.strip(" *") for cell in line.strip("|").split("|")] for line in table.splitlines()[2:]]


def figures(cells):
    """The numbers of each cell that has any. The digits of a name, such as BM25, are none."""
    found = (re.findall(r"(?<![\w.])[-+]?\d+(?:\.\d+)?", cell) for cell in cells)
    return [list(map(float, numbers)) for numbers in found if numbers]


def assert_rounded(written, rebuilt, label):
    """A written cell may leave out the interval."""
    for own, expected in zip(written, rebuilt, strict=True):
        assert own == pytest.approx(expected[: len(own)], abs=0.051), label
