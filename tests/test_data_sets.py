"""Evaluation data as the datasets library and pandas write it."""

import gzip
import json

import datasets
import pytest

from inf_llm.apps.evaluation.sources import load_records
from inf_llm.apps.evaluation.tasks import TASKS, as_answers
from inf_llm.cli import main

ROWS = [
    {"context": 'Zoë said "no",\nthen left.', "input": "NA", "answers": ["007", "it's"], "length": 5},
    {"context": "Bees.", "input": "Who?", "answers": ["Ada"], "length": 1},
]
WRITERS = {
    "hotpotqa.parquet": lambda data, path: data.to_parquet(path),
    "hotpotqa.csv": lambda data, path: data.to_csv(path),
    "hotpotqa.tsv": lambda data, path: data.to_csv(path, sep="\t", encoding="utf-8-sig"),
    "hotpotqa.jsonl.gz": lambda data, path: path.write_bytes(gzip.compress("\n".join(map(json.dumps, ROWS)).encode())),
    "hotpotqa": lambda data, path: datasets.DatasetDict(train=data.select([0]), test=data).save_to_disk(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_form_gives_the_same_records_alone_or_in_a_folder(tmp_path, name):
    (tmp_path / "data").mkdir()
    WRITERS[name](datasets.Dataset.from_list(ROWS), tmp_path / "data" / name)
    for path in (tmp_path / "data" / name, tmp_path / "data"):
        assert [record.fields for record in load_records(path, TASKS["hotpotqa"], False)] == ROWS


@pytest.mark.parametrize("name", ["hotpotqa.parquet", "hotpotqa.jsonl.gz"])
def test_a_damaged_file_is_named(tmp_path, name, model_dir, capsys):
    (tmp_path / name).write_text("not that")
    assert main(["eval", "--data", str(tmp_path / name), "--out", str(tmp_path / "run"), "--model", model_dir]) == 2
    assert f"{name} cannot be" in capsys.readouterr().err


def test_splits_that_leave_a_doubt_are_named(tmp_path):
    data = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(early=data, late=data).save_to_disk(tmp_path / "saved")
    with pytest.raises(ValueError, match="splits early, late"):
        load_records(tmp_path / "saved", TASKS["hotpotqa"], False)


def test_answers_in_squads_shapes_and_answers_that_are_missing():
    assert as_answers({"text": ["a", "b"], "answer_start": [1, 2]}) == as_answers([{"text": "a"}, "b"]) == ["a", "b"]
    for label in (float("nan"), ["a", float("inf")], None):
        with pytest.raises(ValueError, match="an answer must be"):
            as_answers(label)
