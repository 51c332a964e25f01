"""A study from one file, with one's own method, data, metric and table."""

import json
import math
import re
import shutil
import subprocess
from pathlib import Path
from typing import ClassVar

import pytest
import torch
from omegaconf import OmegaConf
from on_ranks import shorten_calibration
from test_study import lines_of, report, write
from tiny import SMALL, make_model, random_ids

from inf_llm import BlockLookup, GreedySearch, PassageSearch, patch_hf
from inf_llm.apps.evaluation.intervals import estimate, estimate_difference
from inf_llm.apps.evaluation.plugins import run_plugins
from inf_llm.apps.evaluation.study import Study
from inf_llm.apps.evaluation.tasks import USER_METRICS
from inf_llm.cli import main
from inf_llm.hf.heads.finder import ModelFinder
from inf_llm.settings.config import USER_LOOKUPS, USER_SEARCHES
from inf_llm.view.requests import by_nearness

SHIPPED = Path(__file__).parents[1] / "studies"
PLUGIN = """
import torch, inf_llm

class Earliest(inf_llm.BlockLookup):
    def score(self, queries, keys, layer):
        return -torch.arange(keys.shape[1])

inf_llm.register_lookup("earliest", Earliest)
inf_llm.register_metric("by-answer", lambda prediction, answers: float(answers[0]))
"""
STUDY = r"""
model: {path: MODEL, budget: 128}
plugins: [mine.py]
baseline: window
group_by: category
arms:
  own: {label: "Mine & 100%", model: {lookup: earliest}}
  blocks: {model: {reread: 0}}
  window: {label: Window, model: {type: stream-llm}}
  bm25: {method: bm25}
max_new_tokens: 2
tasks:
  quiz:
    label: My_quiz
    data: quiz.jsonl
    fields: {context: passage, input: question, answers: gold}
    template: "{context}\n{input}\n{options}"
    metric: by-answer
  probe_passkey: {lengths: [300, 400], limit: 2}
"""
QUIZ = [
    dict(id=f"q{n}", category=category, passage="Some text. " * 30, question="Which?", options=["a", "b"], gold=gold)
    for n, (category, gold) in enumerate([("easy", 1), ("easy", 1), ("hard", 0), ("hard", 0.5)])
]


@pytest.fixture(autouse=True)
def _in_a_folder_with_no_plugins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    forget_plugins()
    shorten_calibration(monkeypatch.setattr)


def forget_plugins():
    for registry in (USER_LOOKUPS, USER_SEARCHES, USER_METRICS):
        registry.clear()


@pytest.fixture
def study(model_dir):
    write("work/quiz.jsonl", QUIZ)
    Path("work/mine.py").write_text(PLUGIN)
    Path("work/trial.yaml").write_text(STUDY.replace("MODEL", model_dir))
    return "work/trial.yaml"


def test_a_study_runs_is_reported_and_knows_its_plugin(study, capsys):
    assert main(["study", study]) == 0
    first = lines_of("runs/trial/own/quiz.jsonl")[0]
    prompt = f"<user\n{QUIZ[0]['passage']}\nWhich?\na\nb>\n<assistant\n"  # A character for each token.
    assert (first["id"], first["category"], first["token_length"]) == ("q0", "easy", len(prompt))

    forget_plugins()
    scores = {row["task"]: row["score"] for row in report(study) if row["run"] == "own"}
    assert scores == {
        "quiz": "62.5",
        "quiz category=easy": "100.0",
        "quiz category=hard": "25.0",
        "probe_passkey": "0.0",
    }
    header, _, own, *_ = Path("report/report.tex").read_text().splitlines()[2:]
    assert header == r"Method & My\_quiz & probe\_passkey & Mean & Difference \\"
    assert re.findall(r"^.*?%|\+?\d+\.\d", own) == [r"Mine \& 100\%", "62.5", "0.0", "31.2", "+0.0"]
    assert re.search(r"\| lookup +\| earliest +\| mass", Path("report/report.md").read_text())

    forget_plugins()
    assert main(["report", "runs/trial"]) == 2
    assert "needs its --plugin" in capsys.readouterr().err

    Path("work/mine.py").write_text(PLUGIN.replace("-torch", "torch"))
    assert main(["study", study]) == 2
    assert "own holds a different run: plugin_code was" in capsys.readouterr().err
    baseline = Path("runs/trial/window/manifest.json").read_bytes()
    shutil.rmtree("runs/trial/own")
    assert main(["study", study]) == 0
    assert Path("runs/trial/window/manifest.json").read_bytes() == baseline


def test_a_plugin_is_known_with_the_modules_beside_it(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("mine.py").write_text("import my_helper")
    codes = []
    for value in (1, 1, 2):
        Path("my_helper.py").write_text(f"SCALE = {value}")
        codes.append(run_plugins(["mine.py"])[0].code)
    assert codes[0] == codes[1] != codes[2]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("baseline=windows", "did you mean 'window'"),
        ("arms.own.metod=bm25", "arms: own: unknown key 'metod'; did you mean 'method'"),
        ("arms.own.model.topk=many", "arm own: topk must be a whole number"),
        ("arms.own.model.dtype=bfloat16", "model.dtype must be the same"),
        ("arms.own.max_source_chars=9", "needs the method document or bm25"),
        ("limit=few", "limit must be a whole number"),
        ("tasks.quiz.fields.input=query", "quiz.jsonl, line 1: the record has no `query`, only id, category"),
        ("tasks.quiz.template='{context}{choices}'", "a slot {choices} that the record cannot fill"),
        ("tasks.quiz.metric=f2", "unknown metric 'f2'"),
        ("tasks.probes.limit=1", "probe_passkey is named twice"),
    ],
)
def test_a_faulty_study_is_refused_before_it_writes(study, capsys, override, message):
    assert main(["study", study, override]) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


def test_a_metric_must_stay_on_its_scale(study, capsys):
    write("work/quiz.jsonl", [QUIZ[0] | {"gold": 7}])
    assert main(["study", study]) == 2
    assert "from 0 to 1, not 7.0" in capsys.readouterr().err


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.name)
def test_a_shipped_study_has_distinct_arms_of_one_model(path):
    study = Study.read(path)
    arms = study.arms(run_plugins(study.plugins))
    assert list(arms) == list(OmegaConf.load(path).arms)
    assert len({repr(arm) for arm in arms.values()}) == len(arms)
    assert len({arm.run.path for arm in arms.values()}) == 1
    assert set(study.labels) == {*arms, *study.task_names}


def test_flags_name_fields_and_line_ends_and_a_field_of_ours_moves_aside(model_dir):
    write("quiz.jsonl", [dict(text="Some text.", gold="a", response="theirs", index=9)])
    flags = ["--fields", "context=text,answers=gold", "--template", r"{context}\n\\n", "--metric", "f1"]
    assert main(["eval", "--model", model_dir, "--data", "quiz.jsonl", "--out", "run", *flags]) == 0
    assert json.loads(Path("run/manifest.json").read_text())["tasks"]["quiz"]["template"] == "{context}\n\\n"
    (line,) = lines_of("run/quiz.jsonl")
    assert (line["input_response"], line["input_index"], line["index"]) == ("theirs", 9, 0)
    assert main(["grade", "run", "--group-by", "colour"]) == 2


def test_an_interrupted_sweep_compares_what_is_there_and_shows_every_setting_that_differs(model_dir):
    command = ["eval", "--model", model_dir, "--tasks", "probe_passkey", "--lengths", "230", "--limit", "3"]
    sweeps = ["--sweep", "model.reread=0,32", "--sweep", "model.lookup_interval=2,4"]
    assert main([*command, *sweeps, "--max-new-tokens", "1", "--out", "runs"]) == 0
    Path("runs/reread=0,lookup_interval=2/probe_passkey.jsonl").unlink()
    cut = "runs/reread=32,lookup_interval=2/probe_passkey.jsonl"
    write(cut, lines_of(cut)[:1])
    assert [(row["records"], row["settings"]) for row in report("runs")] == [
        ("3", "reread=0 memory=full"),
        ("3", "reread=32 memory=auto"),
    ]
    notes = Path("report/report.md").read_text()
    assert "no results from reread=0,lookup_interval=2" in notes
    assert "reread=32,lookup_interval=2 is left out, with 1 of 3 records" in notes


@pytest.mark.parametrize(("right", "low", "high"), [(4, 55.5, 100), (0, 0, 44.5), (2, 12.3, 87.7)])
def test_the_interval_of_four_records_is_jeffreys(right, low, high):
    assert estimate([1] * right + [0] * (4 - right)) == pytest.approx((25 * right, low, high), abs=2)


def test_the_interval_of_a_difference_uses_the_pairs():
    scores = [0.1, 0.9] * 200
    value, low, high = estimate_difference([[0.14, 0.96] * 200], [scores])
    assert value == 5
    assert 4 < low < high < 6


def test_only_the_best_is_bold_and_the_latex_compiles():
    for run, marks in {"a_1": [1, 1, 0], "b#2": [1, 0, 0]}.items():
        for task, own in (("hotpotqa", marks), ("qasper", [1 - mark for mark in marks])):
            write(f"{run}/{task}.jsonl", [{"pred": f"w{i}" * x, "answers": [f"w{i}"]} for i, x in enumerate(own)])
    report("a_1", "b#2", "--label", "qasper", "Q ~ ^")
    rows = Path("report/report.tex").read_text().splitlines()[4:6]
    assert [["mathbf" in cell for cell in row.split(" & ")[1:3]] for row in rows] == [[True, False], [False, True]]
    if not shutil.which("pdflatex"):
        pytest.skip("no LaTeX")
    page = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{report/report}\end{document}"
    Path("paper.tex").write_text(page)
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, stdin=subprocess.DEVNULL)


class Shouting(PassageSearch):
    queries: ClassVar = []

    def score(self, query, blocks):
        self.queries.append(query)
        return [sum(map(str.isupper, block)) for block in blocks]


SHOUT = "HERE IS WHAT MATTERS."
LONG = "a dull line of text. " * 40 + SHOUT + " " + "Another dull line. " * 40


@pytest.mark.parametrize("memory", ["full", "skim"])
def test_a_search_of_ones_own_chooses_the_passages(tokenizer, memory, monkeypatch):
    monkeypatch.setattr(ModelFinder, "probe", lambda _, ids: by_nearness(ids))  # Random heads look anywhere.
    model = make_model(max_position_embeddings=1024)
    prompts = [LONG + "\n\nwhich line?", "so. " * 9 + LONG + "\n\nand now?"]
    Shouting.queries.clear()
    searcher = GreedySearch(patch_hf(model, budget=256, search=Shouting, memory=memory, tokenizer=tokenizer), tokenizer)
    for prompt in prompts:
        best = max(searcher.prefill(prompt).explain().sources, key=lambda source: source.score)
        assert SHOUT in prompt[best.start : best.end]
    assert {"which line?", "and now?"} <= {query.strip() for query in Shouting.queries}


def giving(base, scores):
    return type("Mine", (base,), {"score": lambda self, _, blocks, *more: scores(blocks)})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(lookup=giving(BlockLookup, lambda keys: torch.full(keys.shape[:2], math.nan))), "Mine.score gave NaN"),
        (dict(search=giving(PassageSearch, lambda blocks: [math.nan] * len(blocks))), "Mine.score gave NaN"),
        (dict(search=giving(PassageSearch, lambda blocks: [1.0])), r"must give \d+ numbers"),
        (dict(search=Shouting, reread=0), "needs type=inf-llm, reread"),
        (dict(search="dense"), "unknown search 'dense'"),
    ],
)
def test_a_faulty_lookup_or_search_is_named(tokenizer, settings, message):
    with pytest.raises(ValueError, match=message):
        GreedySearch(patch_hf(make_model(), **SMALL, **settings), tokenizer).prefill(input_ids=random_ids(300))


def test_explain_shows_a_conversations_view_as_text(model_dir, capsys):
    Path("mine.py").write_text(f"import inf_llm, {__name__} as own\ninf_llm.register_search('shout', own.Shouting)")
    turns = [("system", "be brief."), ("user", LONG), ("assistant", "read."), ("user", "which line?")]
    Path("chat.json").write_text(json.dumps([{"role": role, "content": content} for role, content in turns]))
    command = ["explain", "chat.json", "--messages", "--model", model_dir, "model.budget=400", "--plugin", "mine.py"]
    command += ["model.search=shout", "--evidence", SHOUT, "--evidence", LONG[:600]]
    assert main(command) == 0
    shown = json.loads(capsys.readouterr().out)
    excerpts = [(each["kind"], each["turn"], each["role"], each["text"]) for each in shown["excerpts"]]
    assert excerpts[0] == ("pinned", 0, "system", "be brief.")
    assert excerpts[-1] == ("pinned", 3, "user", "which line?")
    assert [each[:3] for each in excerpts if SHOUT in each[3]] == [("found", 1, "user")]
    assert list(shown["evidence"].values()) == [True, False]

    assert main([*command, "--text"]) == 0
    text = capsys.readouterr().out
    assert re.search(r"Searched for: .*which line\?", text)
    assert re.search(r"\[turn 1, system: tokens 8 to 17, always in view\]\n  be brief.\n", text)
    assert f"Evidence seen: {SHOUT}" in text
