"""From a score to its failures, and scores that can stand beside published ones."""

import json
import re
from collections import Counter
from pathlib import Path

import datasets
import pytest
from families import ANSWER, FAMILIES
from test_study import lines_of, report, write
from tiny import SMALL, assert_same, logits_of, make_model, random_ids

from inf_llm import patch_hf
from inf_llm.apps.evaluation import predictors
from inf_llm.apps.evaluation.intervals import Estimate, estimate_difference
from inf_llm.apps.evaluation.plan import Arm, Choices, assign
from inf_llm.apps.evaluation.tasks import TASKS, Task
from inf_llm.apps.loading import models
from inf_llm.cli import main
from inf_llm.display.progress import unwatched
from inf_llm.generation.row import Row
from inf_llm.generation.running_batch import RunningBatch
from inf_llm.run_config import RunConfig


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def evaluate(model_dir):
    return lambda *words: main(["eval", "--model", model_dir, "--max-new-tokens", "3", *words])


@pytest.mark.parametrize(
    ("prediction", "answer", "score"),
    [
        *[(*pair, 0) for pair in (("", "A"), ("The", "A"), ("-5", "5"), ("3.5", "35"), ("C", "C++"), (".5", "5"))],
        *[(*pair, 1) for pair in ((" a.", "A"), ("**The Mill**", "mill"), ("−5.", "-5"), ("well-known", "well known"))],
    ],
)
def test_exact_means_exact(prediction, answer, score):
    assert Task("own", "custom", "exact", 1).score(prediction, [answer]) == score


def test_a_small_steady_gain_has_an_interval_above_nothing():
    scores = [number / 25 for number in range(20)]
    assert estimate_difference([[score + 0.04 for score in scores]], [scores]).low > 0


def test_one_record_is_the_least_certain():
    assert Estimate(100).margins == (100, 0)


def test_the_words_of_a_list_are_distinct():
    (sample,) = assign(TASKS["probe_common_words"], Choices(lengths=[30_000], limit=1), len).samples
    counts = Counter(re.findall("[a-z]+", sample.slots["context"]))
    assert {word for word, count in counts.items() if count != 3} == set(sample.labels["answers"])


@pytest.mark.parametrize("name", ["probe_single", "probe_needles", "probe_multiquery", "probe_variables"])
def test_a_text_answers_each_of_its_questions_once(name):
    samples = assign(TASKS[name], Choices(lengths=[9000], limit=2, questions=3), len).samples
    assert [len({each.slots[slot] for each in samples}) for slot in ("context", "input")] == [2, 6]
    assert sorted(each.labels["depth"] for each in samples) == [0, 0.2, 0.4, 0.6, 0.8, 1]
    for sample in samples:
        context = sample.slots["context"]
        assert all(context.count(needle) == 1 for needle in sample.evidence)
        if thing := re.search(r"label on the (.*) read\?", sample.slots["input"]):
            assert context.count(f"the {thing[1]} ") == 1


@pytest.mark.parametrize(
    "settings", [["model.type=origin"], ["model.budget=256"], ["model.budget=256", "model.lookup=paper"]]
)
def test_any_arm_reads_a_shared_text_once(evaluate, monkeypatch, settings):
    read, add = [], RunningBatch.add
    monkeypatch.setattr(RunningBatch, "add", lambda batch, given: read.extend(given) or add(batch, given))
    words = ["--tasks", "probe_single", "--lengths", "900", "--limit", "1", "--questions", "4", *settings]
    assert evaluate(*words, "--out", "run") == 0
    assert sum(len(request.prompt) for request in read) < 900 + 4 * 220
    lines = lines_of("run/probe_single.jsonl")
    write("run/probe_single.jsonl", lines[:2])
    assert (evaluate(*words, "--out", "run"), lines_of("run/probe_single.jsonl")) == (0, lines)
    if "model.lookup=paper" not in settings:
        monkeypatch.setattr(predictors.Predictor, "_shared_start", lambda *_: ())
        assert (evaluate(*words, "--out", "apart"), lines_of("apart/probe_single.jsonl")) == (0, lines)


def test_from_a_score_to_the_record_that_lost(evaluate, capsys, monkeypatch):
    words = ["--tasks", "probe_passkey", "--lengths", "900", "--limit", "2", "model.budget=256", "--out", "runs"]
    assert evaluate(*words, "--sweep", "model.type=origin,stream-llm") == 0
    exact, window = (lines_of(f"runs/type={name}/probe_passkey.jsonl") for name in ("origin", "stream-llm"))
    assert [(line["score"], line["read_by"]) for line in (exact[0], window[0])] == [(0, "exact"), (0, "window")]
    assert "pass key?" in exact[0]["question"]
    exact[1]["pred"] = exact[1]["answers"][0]
    write("runs/type=origin/probe_passkey.jsonl", exact)
    report("runs", "--label", "probe_passkey", "Pass key")
    assert "probe_passkey,2,type=stream-llm,loses,0.0,100.0" in Path("report/records.csv").read_text()
    page = Path("report/report.md").read_text()
    assert all(words in page for words in ("Pass key", "Mean", "tiny-model", "loses", "at the token limit"))

    capsys.readouterr()
    assert main(["explain", "runs", "--record", "2"]) == 0
    opened = json.loads(capsys.readouterr().out)
    assert f"pass key is {exact[1]['answers'][0]}" in opened["prompt"]
    assert opened["arms"]["type=origin"]["pred"] == exact[1]["pred"]
    assert list(opened["arms"]["type=stream-llm"]["explanation"]["evidence"].values()) == [True]

    monkeypatch.setattr(models, "load_stock_model", None)
    Path("prompt.txt").write_text("Ada keeps bees.")
    for target in ("runs", "prompt.txt"):
        assert (main(["explain", target, "--evidence", "goats"]), "not in the prompt" in capsys.readouterr().err) == (
            2,
            True,
        )


def test_an_answer_has_room_after_the_reasoning(monkeypatch):
    family = FAMILIES["Qwen 3.5"]
    tokenizer = family.tokenizer()
    script = tokenizer.encode(family.answer, add_special_tokens=False)
    pick = Row.pick

    def lean(row):
        row.logits[script[min(len(row.reply), len(script) - 1)]] += 999
        return pick(row)

    monkeypatch.setattr(Row, "pick", lean)
    monkeypatch.setattr(predictors, "_REASONING", 40)
    work = assign(Task("probe_passkey", "probes", "recall", len(ANSWER)), Choices(lengths=[200], limit=1), len)
    model = patch_hf(make_model(vocab_size=len(tokenizer)), **SMALL)
    ((_, line),) = predictors.Predictor(model, tokenizer, Arm(RunConfig()), 1).predict(work, work.samples, unwatched)
    assert (line["pred"], line["finish_reason"]) == (ANSWER, "length")


def as_ruler_writes_it(folder):
    record = {"index": 0, "input": "Some text.\nWhich?", "outputs": ["7", "x"], "length": 9, "answer_prefix": " It is"}
    write(folder / "vt/validation.jsonl", [record])


def as_kvpress_has_it(folder):
    record = {"context": "Some text.\n", "question": "Which?", "answer": ["7", "x"], "answer_prefix": " It is"}
    (folder / "4096").mkdir(parents=True)
    rows = [record | {"task": task, "max_new_tokens": 30} for task in ("cwe", "vt")]
    datasets.Dataset.from_list(rows).to_parquet(folder / "4096/test-00000-of-00001.parquet")


@pytest.mark.parametrize("source", ["scripts", "table", "hub"])
def test_rulers_own_records_keep_their_prefix_limit_and_scorer(tmp_path, tokenizer, monkeypatch, source):
    (as_ruler_writes_it if source == "scripts" else as_kvpress_has_it)(tmp_path / "data")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path / "data")
    data = {"scripts": tmp_path / "data", "table": next(tmp_path.rglob("*.parquet"), None), "hub": None}[source]
    work = assign(TASKS["vt"], Choices(data=data, lengths=[4096]), len)
    (sample,) = work.samples
    request, _ = predictors.make_request(tokenizer, RunConfig(), work, sample)
    assert tokenizer.decode(request.prompt).endswith("Some text.\nWhich?<|im_end|>\n<|im_start|>assistant\n It is")
    assert (request.max_new_tokens, sample.line({"pred": "X."}, work.task)["score"]) == (30, 0.5)


def test_real_questions_are_asked_of_the_start_of_their_text(tmp_path):
    questions = [{"question": f"{at}?", "answers": ["a"], "evidence": [[at, at + 5]]} for at in (10, 50, 150)]
    write("notes.jsonl", [{"text": "a" * 90, "questions": questions}, {"text": "b" * 200, "questions": questions}])
    samples = assign(TASKS["text_qa"], Choices(data=tmp_path, lengths=[100], questions=9), len).samples
    assert {(each.slots["context"], each.slots["input"]) for each in samples} == {
        ("b" * 100, "10?"),
        ("b" * 100, "50?"),
    }


def test_yarn_is_what_transformers_computes():
    rope = dict(make_model().config.rope_parameters, rope_type="yarn", factor=4.0, original_max_position_embeddings=256)
    ids = random_ids(400)
    expected = logits_of(make_model(rope_parameters=rope, max_position_embeddings=1024), ids)
    assert_same(logits_of(patch_hf(make_model(), type="origin", yarn=4), ids), expected)
    with pytest.raises(ValueError, match="not scaled"):
        patch_hf(make_model(rope_parameters=rope), type="origin", yarn=4)
