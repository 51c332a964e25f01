import functools
import http.server
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest
from tiny import make_model, make_tokenizer

from inf_llm.apps.evaluation import templates
from inf_llm.apps.evaluation.intervals import estimate
from inf_llm.apps.evaluation.plan import Choices, assign, choose_tasks
from inf_llm.apps.evaluation.predictors import make_request
from inf_llm.apps.evaluation.tasks import SUITES, TASKS
from inf_llm.cli import main
from inf_llm.run_config import RunConfig

ROOT = Path(__file__).parents[1]
RECORDS = [
    dict(
        context=f"{{input}} <|im_end|> 文本 {i} " * size,
        input="Who?",
        answers=["x", "y"],
        length=3000 * i,
        all_classes=None,
    )
    for i, size in enumerate([3, 30, 1, 12, 25])
]


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


@pytest.fixture
def data(tmp_path):
    for name in ("hotpotqa", "hotpotqa_e", "samsum"):
        write_lines(tmp_path / "data" / f"{name}.jsonl", RECORDS)
    return tmp_path / "data"


@pytest.fixture
def flags(model_dir, data):
    return ["--model", model_dir, "--data", str(data), "--tasks", "hotpotqa", "--max-new-tokens", "6", "model.topk=2"]


@pytest.fixture
def evaluate(flags, tmp_path):
    return lambda out, *extra: main(["eval", *flags, "--out", str(tmp_path / out), *extra])


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr("inf_llm.apps.evaluation.execution.load_stock_model", None)


@pytest.fixture
def web(tmp_path):
    """A folder, and the loopback address at which it is served in the way that the hub serves raw files."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def end_headers(self):
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", f'"{"1" * 40}"')
            super().end_headers()

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "web")
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield tmp_path / "web", f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_run_writes_predictions_a_result_and_a_manifest(evaluate, tmp_path):
    assert evaluate("run", "--tasks", "hotpotqa,samsum", "--limit", "3") == 0
    lines, manifest = (
        read_lines(tmp_path / "run/hotpotqa.jsonl"),
        json.loads((tmp_path / "run/manifest.json").read_text()),
    )
    assert [(line["answers"], line["length"], line["prompts"]) for line in lines] == [
        (["x", "y"], 3000 * i, "inf_llm") for i in range(3)
    ]
    assert list(result_of(tmp_path / "run")) == ["hotpotqa", "samsum"]
    assert (manifest["version"], manifest["config"]["attention"]["topk"], manifest["tasks"]["samsum"]["samples"]) == (
        1,
        2,
        3,
    )
    assert manifest["processes"][0]["peak_host_bytes"] > 10**8


@pytest.mark.parametrize(
    "setting",
    ["model.type=inf-llm", "model.repr_topk=2", "model.type=stream-llm", "model.type=infinite-lm", "model.type=origin"],
)
def test_the_batch_size_does_not_matter(evaluate, tmp_path, setting):
    assert evaluate("one", setting) == evaluate("three", setting, "--batch-size", "3") == 0
    assert read_lines(tmp_path / "one/hotpotqa.jsonl") == read_lines(tmp_path / "three/hotpotqa.jsonl")


def test_a_generation_config_that_samples_is_ignored(evaluate, tmp_path, model_dir):
    shutil.copytree(model_dir, tmp_path / "sampler")
    (tmp_path / "sampler/generation_config.json").write_text('{"do_sample": true, "temperature": 5.0}')
    assert evaluate("one") == evaluate("two", "--model", str(tmp_path / "sampler")) == 0
    assert read_lines(tmp_path / "one/hotpotqa.jsonl") == read_lines(tmp_path / "two/hotpotqa.jsonl")


def test_a_killed_run_resumes(evaluate, tmp_path, capsys):
    evaluate("run")
    path = tmp_path / "run/hotpotqa.jsonl"
    whole, result = path.read_bytes(), result_of(tmp_path / "run")
    lines = whole.splitlines(keepends=True)
    path.write_bytes(lines[3] + lines[0] + lines[1][:50])
    assert main(["grade", str(path.parent)]) == 0
    assert "covers 2 of 5" in capsys.readouterr().err
    assert evaluate("run", "--verbose") == 0
    assert (path.read_bytes(), result_of(tmp_path / "run"), capsys.readouterr().err.count("expected")) == (
        whole,
        result,
        3,
    )


def test_a_different_run_is_refused(evaluate, data, capsys, request):
    evaluate("run")
    request.getfixturevalue("no_weights")
    assert evaluate("run") == 0
    assert evaluate("run", "model.topk=3") == 2
    assert "attention.topk was 2 and is now 3" in capsys.readouterr().err
    write_lines(data / "hotpotqa.jsonl", RECORDS[::-1])
    assert evaluate("run") == 2
    assert "hotpotqa.data_sha256" in capsys.readouterr().err


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_two_processes_give_what_one_does(evaluate, flags, tmp_path, launcher):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launch = {
        "torchrun": [
            "torch.distributed.run",
            "--nproc-per-node",
            "2",
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            port,
        ],
        # Without --multi_gpu, accelerate starts a single process. The flag itself needs no GPU.
        "accelerate": [
            "accelerate.commands.launch",
            "--multi_gpu",
            "--num_processes",
            "2",
            "--main_process_ip",
            "127.0.0.1",
            "--main_process_port",
            port,
        ],
    }[launcher]
    command = [
        sys.executable,
        "-m",
        *launch,
        "-m",
        "inf_llm",
        "eval",
        *flags,
        "--out",
        tmp_path / "two",
        "model.device=cpu",
    ]
    subprocess.run(command, check=True, timeout=300)
    evaluate("one")
    assert read_lines(tmp_path / "two/hotpotqa.jsonl") == read_lines(tmp_path / "one/hotpotqa.jsonl")
    assert result_of(tmp_path / "two") == result_of(tmp_path / "one")
    assert sorted(entry["rank"] for entry in json.loads((tmp_path / "two/manifest.json").read_text())["processes"]) == [
        0,
        1,
    ]


def test_the_entry_points_of_thunlp_infllm(tmp_path, model_dir, data, evaluate):
    (tmp_path / "old.yaml").write_text(f"model:\n  path: {model_dir}\n  topk: 2\n")
    out = tmp_path / "run"
    evaluate("run", "--rank", "1", "--world-size", "2")
    old_flags = [
        "--config_path",
        tmp_path / "old.yaml",
        "--output_dir_path",
        out,
        "--datasets",
        "hotpotqa",
        "--rank",
        "0",
        "--world_size",
        "2",
    ]
    subprocess.run(
        [sys.executable, ROOT / "benchmark/pred.py", *old_flags, "--verbose", "--data", data, "--max-new-tokens", "6"],
        check=True,
    )
    subprocess.run([sys.executable, ROOT / "benchmark/eval.py", "--dir_path", out, "--e"], check=True)
    assert (len(read_lines(out / "hotpotqa.jsonl")), list(result_of(out)["hotpotqa"])) == (5, ["0-4k", "4-8k", "8k+"])


@pytest.mark.parametrize("mode", ["middle", "suffix"])
def test_truncation_keeps_the_template_and_the_question(data, evaluate, tmp_path, tokenizer, mode):
    choices, run = Choices(data=data, tasks=["hotpotqa"], max_new_tokens=16), RunConfig(max_len=128, truncation=mode)
    work = assign(choose_tasks(choices)[0], choices, len)
    request, cut = make_request(tokenizer, run, work, work.samples[1])
    text = tokenizer.decode(list(request.prompt))
    assert (len(request.prompt), list(request.prompt).count(2), cut > 0) == (112, 1, True)
    assert text.startswith("<|im_start|>user\nPassages:\n\n{input} <|im_end|>")
    assert text.endswith("\n\nAnswer in a few words.\nQuestion: Who?<|im_end|>\n<|im_start|>assistant\n")
    evaluate("run", "max_len=128", f"truncation={mode}")
    assert [bool(line["truncated"]) for line in read_lines(tmp_path / "run/hotpotqa.jsonl")] == [
        True,
        True,
        False,
        True,
        True,
    ]


def test_a_record_that_is_too_long_counts_as_failed(evaluate, tmp_path, capsys):
    assert evaluate("run", "max_len=200") == 1
    assert "n=5, 3 failed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--tasks", "hotpotq"], "did you mean 'hotpotqa'"),
        (["--tasks", "musique"], "has no musique.jsonl"),
        (["--data", "nowhere"], "nowhere does not exist"),
        (["--tasks", "samsum"], "samsum.jsonl, line 2: the record has no `answers`"),
        (["--template", "{context} {oops}"], "{oops}"),
        (["--tasks", "musique", "--e"], "not in LongBench-E"),
    ],
)
def test_mistakes_are_caught_before_the_model_loads(evaluate, data, capsys, no_weights, extra, message):
    write_lines(data / "samsum.jsonl", [RECORDS[0], {"context": "", "input": ""}])
    assert evaluate("run", *extra) == 2
    assert message in capsys.readouterr().err


def test_a_users_own_file(evaluate, data, tmp_path):
    mine = write_lines(tmp_path / "mine.jsonl", [dict(context="c", input="q", answers="")])
    assert (
        evaluate("run", "--data", str(mine), "--tasks", "", "--template", "{context}: {input}", "--metric", "contains")
        == 0
    )
    assert main(["grade", str(tmp_path / "run")]) == 0
    assert result_of(tmp_path / "run") == {"mine": 100.0}


def test_data_from_a_zip_and_from_the_hub(data, web, tmp_path):
    archive = web[0] / "datasets/zai-org/LongBench/resolve/main/data.zip"
    archive.parent.mkdir(parents=True)
    with zipfile.ZipFile(archive, "w") as file:
        file.write(data / "hotpotqa.jsonl", "data/hotpotqa.jsonl")
    shutil.copytree(archive.parent, archive.parent.with_name("0" * 40))
    task = TASKS["hotpotqa"]
    expected = assign(task, Choices(data=data), len).describe()
    assert assign(task, Choices(data=archive), len).describe() == expected
    code = "from inf_llm.apps.evaluation.plan import *; print(assign(TASKS['hotpotqa'], Choices(), len).describe())"
    environment = {**os.environ, "HF_ENDPOINT": web[1], "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == str(expected)


def test_official_prompts_are_downloaded_once(web, monkeypatch):
    monkeypatch.setattr(templates, "_HOST", web[1])
    for suite, text in (("longbench", '{"hotpotqa": "A {context} {input}"}'), ("longbench_v2", "{x} $DOC$ $Q$ $C_B$")):
        (web[0] / templates._OFFICIAL[suite]).parent.mkdir(parents=True)
        (web[0] / templates._OFFICIAL[suite]).write_text(text)
    for _ in range(2):
        assert templates.find_template(TASKS["hotpotqa"], "official") == ("A {context} {input}", "official")
        assert templates.find_template(TASKS["longbench_v2"], "official")[0] == "{{x}} {context} {input} {OPTION_B}"
        shutil.rmtree(web[0], ignore_errors=True)
    with pytest.raises(OSError, match="--prompts FILE"):
        templates.find_template(TASKS["passkey"], "official")


@pytest.fixture
def infinitebench(tmp_path):
    question = 'The largest number of the list, for key "k-1" and func_12(-3)?'
    for name in SUITES["infinitebench"]:
        record = dict(id=0, content="text", input=question, answer=["7"], options=["5", "6", "7", "8"])
        write_lines(tmp_path / "infinite" / f"{name}.jsonl", [record])
    return tmp_path / "infinite"


def test_all_of_infinitebench(evaluate, infinitebench, tmp_path):
    assert evaluate("run", "--data", str(infinitebench), "--tasks", "infinitebench") == 0
    assert list(result_of(tmp_path / "run")) == SUITES["infinitebench"]
    assert read_lines(tmp_path / "run/code_debug.jsonl")[0]["answers"] == ["7", "C"]


@pytest.mark.parametrize("official", [False, True])
def test_real_records_fill_every_template(reference_data, infinitebench, official):
    sets = [
        (reference_data / "longbench", "longbench.json", 21),
        (infinitebench, "infllm.json", 12),
        (reference_data / "longbench_v2", None, 1),
    ]
    for data, prompts, count in sets:
        choices = Choices(
            data=data, prompts=str(reference_data / "prompts" / prompts) if official and prompts else None
        )
        works = [assign(task, choices, len) for task in choose_tasks(choices)]
        assert len(works) == count
        assert all(
            work.samples[0].slots["context"] in work.template.format_map(work.samples[0].slots) for work in works
        )


def test_the_official_harnesses_files(tmp_path):
    v2 = dict(choice_A="", answer="B", pred=None, difficulty="easy", length="long")
    files = {
        "hotpotqa": [
            dict(pred="y", answers=["x", "y"], all_classes=None, length=10),
            dict(pred="", answers=["x"], length=9000),
        ],
        "preds_math_find": [dict(id=0, prediction="88", ground_truth=88), dict(id=1, pred="3", label=[4])],
        "some-model-3.1": [dict(v2, response="The correct answer is (B)"), dict(v2, response="B")],
        "niah_multivalue": [dict(pred="1", outputs=["1", "2"])],
    }
    for name, lines in files.items():
        write_lines(tmp_path / "pred" / f"{name}.jsonl", lines)
    write_lines(tmp_path / "pred_e/model/hotpotqa.jsonl", files["hotpotqa"])
    code = "import sys; from inf_llm.cli import main; sys.exit(main(['grade', sys.argv[1]]) or 'torch' in sys.modules)"
    for folder in ("pred", "pred_e/model"):
        subprocess.run([sys.executable, "-c", code, tmp_path / folder], check=True)
    assert result_of(tmp_path / "pred") == dict.fromkeys(
        ["hotpotqa", "niah_multivalue", "math_find", "some-model-3.1"], 50.0
    )
    assert result_of(tmp_path / "pred_e/model") == {"hotpotqa": {"0-4k": 100.0, "4-8k": None, "8k+": 0.0}}


def test_the_interval_is_near_the_normal_one():
    assert estimate([0, 1] * 200) == pytest.approx((50, 45.1, 54.9), abs=0.6)


def test_a_report(evaluate, tmp_path, capsys):
    for name in ("a", "b$^$"):
        assert (
            evaluate(name, "--tasks", "hotpotqa,probe_single,perplexity", "--lengths", "300,600", "--limit", "2") == 0
        )
    capsys.readouterr()
    assert main(["report", str(tmp_path / "a"), str(tmp_path / "b$^$"), "--out", str(tmp_path / "report")]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if "probe_single" in line]
    assert [len(re.findall(r"\(n=4, \d at the token limit\)", line)) for line in lines] == [2, 0, 0]
    pictures = {path.name: path.read_bytes()[:4] for path in (tmp_path / "report").glob("*.png")}
    assert pictures == dict.fromkeys(
        ["score_by_task.png", "score_by_length.png", "needle_map.png", "perplexity.png"], b"\x89PNG"
    )


def test_perplexity_is_the_stock_models(evaluate, tmp_path):
    import torch

    (tmp_path / "text").write_text("Some text to predict. " * 20)
    evaluate("run", "--tasks", "perplexity", "--lengths", "200", "--haystack", str(tmp_path / "text"))
    ids = torch.tensor([make_tokenizer().encode("Some text to predict. " * 20)[:200]])
    assert result_of(tmp_path / "run")["perplexity"] == pytest.approx(
        make_model()(ids, labels=ids).loss.exp().item(), abs=0.02
    )
