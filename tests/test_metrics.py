"""The official scorers are the oracle."""

import json

import pytest

from inf_llm.apps.evaluation.grading import drop_first_number
from inf_llm.apps.evaluation.tasks import LONGBENCH_E, SUITES, TASKS, as_answers

# Where the official scorer crashes, or rejects a right answer for its label's type: (task, its note) -> our score.
DEPARTURES = {
    ("gov_report", "RecursionError gives 0"): 0.001662510357495013,
    ("kv_retrieval", "list label never matches"): 1.0,
    ("math_find", "decimal with int label"): 1.0,
    ("math_find", "string label"): 1.0,
    ("code_run", "string label never matches"): 1.0,
}


def test_every_score_vector(reference_data):
    rows = [json.loads(line) for line in (reference_data / "score_vectors.jsonl").read_bytes().splitlines()]
    wrong = []
    for row in rows:
        prediction = drop_first_number(row["pred"]) if row.get("model_name") == "gpt4" else row["pred"]
        score = TASKS[row["task"]].score(prediction, as_answers(row["answers"]), row["all_classes"])
        if abs(score - DEPARTURES.get((row["task"], row.get("note")), row["score"])) > 1e-9:
            wrong.append((row["task"], row["pred"][:200], row["answers"], row["score"], score))
    assert (len(rows), wrong) == (758, [])


def test_the_suites_are_whole():
    assert [len(SUITES["longbench"]), len(LONGBENCH_E), len(SUITES["infinitebench"])] == [21, 13, 12]


@pytest.mark.parametrize("name", [name for name in TASKS if name != "perplexity"])
def test_an_empty_prediction_scores_zero(name):
    assert TASKS[name].score("", ["7"], ["7", "8"]) == 0


@pytest.mark.parametrize(
    ("name", "prediction", "label", "score"),
    [
        ("hotpotqa", "The red fox!", ["a hen", "red fox"], 1),
        ("hotpotqa", "red dog", "red fox", 0.5),
        ("triviaqa", "\nParis\nLondon", ["London"], 0),
        ("multifieldqa_zh", "北京。", ["北京"], 1),
        ("gov_report", "a b c. d", ["a x c d"], 0.75),
        ("passage_retrieval_en", "Paragraph 7 or 07", ["Paragraph 7"], 0.5),
        ("lcc", "# note\nreturn 1", ["return 2"], 0.88),
        ("longbench_v2", "The correct answer is **(B)**", "B", 1),
        ("kv_retrieval", 'It is "abc-1".', ["abc-1"], 1),
        ("math_find", "88.0", 88, 1),
        ("code_run", "it returns -4.", "-4", 1),
        ("math_calc", "79, 59, 0, 5", [[79, 59, 73, 5]], 0.5),
        ("probe_multivalue", "12 and 34", ["12", "34", "56", "78"], 0.5),
    ],
)
def test_worked_examples(name, prediction, label, score):
    assert TASKS[name].score(prediction, as_answers(label)) == pytest.approx(score)
