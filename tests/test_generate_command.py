import itertools
import json
import subprocess
import sys

import pytest
from tiny import make_model, make_tokenizer

from inf_llm import GreedySearch, patch_hf
from inf_llm.cli import COMMANDS, main

RECORDS = [
    {"id": 1, "prompt": "long " * 150},
    {"messages": [{"role": "user", "content": "你好<|im_end|>"}]},
    {"prompt": "short"},
    {"prompt": "longer " * 120},
    {"prompt": "middle " * 20},
]


@pytest.fixture
def generate(tmp_path, model_dir):
    def run(*extra, records=RECORDS, output="out.jsonl"):
        lines = [record if isinstance(record, str) else json.dumps(record) for record in records]
        (tmp_path / "in.jsonl").write_text("\n".join(lines))
        paths = ["--input", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / output)]
        status = main(["generate", "--model", model_dir, "model.topk=2", *paths, "--max-new-tokens", "8", *extra])
        written = (tmp_path / output).read_text().split("\n")[:-1] if (tmp_path / output).exists() else []
        return status, [json.loads(line) for line in written]

    return run


@pytest.mark.parametrize("batch_size", ["1", "2", "8"])
def test_output_is_in_input_order_at_any_batch_size(generate, batch_size):
    model, tokenizer = make_model(max_position_embeddings=1024), make_tokenizer()
    searcher = GreedySearch(patch_hf(model, topk=2, tokenizer=tokenizer), tokenizer)
    texts = searcher.generate([record.get("prompt") or record["messages"] for record in RECORDS], max_new_tokens=8)
    status, lines = generate("--batch-size", batch_size)
    assert {line.pop("finish_reason") for line in lines} <= {"length", "eos"}
    assert any([line.pop("sources", None) for line in lines])
    assert (status, lines) == (0, [{**record, "text": text} for record, text in zip(RECORDS, texts, strict=True)])


def test_resuming(generate, tmp_path, capsys):
    whole, output = generate(), tmp_path / "out.jsonl"
    output.write_bytes(output.read_bytes()[:-300])
    assert generate() == whole
    assert generate(records=RECORDS[::-1]) == (2, whole[1])
    assert "does not answer this input" in capsys.readouterr().err


def test_bad_rows_do_not_end_the_run(generate):
    status, lines = generate(
        "max_len=100", records=["{oops", {"prompt": ""}, {"text": "a"}, {"messages": [1]}, RECORDS[0], RECORDS[2]]
    )
    assert status == 1
    assert [f"line {i}" in line.get("error", "") for i, line in enumerate(lines, 1)] == [True] * 5 + [False]
    assert lines[5]["text"]


def test_a_row_that_cannot_fit_fails_alone(generate, monkeypatch):
    monkeypatch.setattr("inf_llm.cache.footprint.free_host_memory", lambda: 2**20)
    status, lines = generate(records=[{"prompt": "a" * 5000}, RECORDS[2]])
    assert (status, "GiB of RAM" in lines[0]["error"], lines[1]["finish_reason"]) == (1, True, "length")


@pytest.mark.parametrize(("override", "message"), [("model.topk=99", "trained window"), ("model.n_locl=9", "n_local")])
def test_bad_settings_are_refused_before_weights_load(generate, monkeypatch, capsys, override, message):
    monkeypatch.setattr("inf_llm.apps.loading.models.load_model", None)
    assert generate(override) == (2, [])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_does_not_import_torch(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "inf_llm", *command.split(), "--help"],
        capture_output=True,
        text=True,
    )
    assert result.stdout.startswith("usage: inf-llm")
    assert "torch" not in result.stderr


def test_a_records_own_options_win(generate):
    def texts(*extra, **own):
        return [line["text"] for line in generate(*extra, records=[RECORDS[2] | own], output=f"{next(numbers)}")[1]]

    numbers = itertools.count()
    (usual,) = texts()
    assert texts(max_tokens=3) == texts("--max-new-tokens", "3") != [usual]
    assert texts(stop=usual[-1]) == [usual.partition(usual[-1])[0]]
    assert texts(temperature=1.5, seed=4) == texts("--temperature", "1.5", "--seed", "4") != [usual]
    form = {"type": "json_schema", "json_schema": {"schema": {"enum": [17]}}}
    assert texts(response_format=form) == ["17"]


def test_lines_of_an_openai_batch_and_text_parts(generate):
    body = {"model": "any", "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    records = [{"messages": [{"role": "user", "content": "Hi"}]}, line, line | {"body": body | {"n": 2}}]
    status, (plain, batched, refused) = generate(records=records)
    assert (status, batched["custom_id"], batched["text"]) == (1, "a", plain["text"])
    assert "its n is not supported" in refused["error"]
