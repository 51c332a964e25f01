"""A model split over processes gives what one process gives."""

import json
import socket
import subprocess
import sys

import on_ranks
import pytest
from tiny import SMALL, assert_same, make_model, make_tokenizer

from inf_llm import GreedySearch, patch_hf
from inf_llm.cli import main

SETTINGS = [f"model.{name}={value}" for name, value in (SMALL | dict(reread=0)).items()]


@pytest.fixture
def torchrun(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(processes, *command):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        where = ["--master-addr=127.0.0.1", f"--master-port={port}", f"--nproc-per-node={processes}"]
        subprocess.run([sys.executable, "-m", "torch.distributed.run", *where, *command], check=True, timeout=400)

    return run


def test_two_ranks_keep_half_the_pages_each_and_agree_with_one_process(torchrun, tmp_path, monkeypatch):
    for family, shape in on_ranks.FAMILIES.items():
        make_model(family, **shape).save_pretrained(tmp_path / family)
    on_ranks.shorten_calibration(monkeypatch.setattr)
    alone = on_ranks.results(tmp_path, "alone")
    torchrun(2, on_ranks.__file__, tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))

    assert first == second
    assert 2 * (first.pop("bytes") - 800) == alone.pop("bytes") - 800  # Each has all 200 ids.
    assert "cannot split latent attention" in first.pop("refusal")
    del first["sampled"], alone["sampled"]
    assert alone["llama 0"]["sources"]
    assert_same(first, alone)

    searcher = GreedySearch(patch_hf(make_model(num_hidden_layers=3), **SMALL), make_tokenizer())
    saved_by_two = searcher.load_context(tmp_path / "split-llama-0")
    assert_same(searcher.score(input_ids=[[5, 6, 7]], context=saved_by_two), alone["llama 0"]["after a file"])


def test_two_copies_of_a_split_model_share_the_records_of_both_commands(torchrun, model_dir, tmp_path):
    records = [{"prompt": f"Record {n}. " * 20} for n in range(5)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))

    def commands(name, *more):
        common = ["--model", model_dir, *SETTINGS, "--max-new-tokens", "4", *more]
        generate = ["generate", "--input", f"{tmp_path}/in.jsonl", "--output", f"{tmp_path}/{name}.jsonl"]
        evaluate = ["eval", "--tasks", "probe_passkey", "--lengths", "300", "--out", f"{tmp_path}/{name}"]
        return [generate + common, evaluate + common]

    assert list(map(main, commands("alone"))) == [0, 0]
    script = f"from inf_llm.cli import main\nassert not any(map(main, {commands('split', 'model.tp_size=2')!r}))"
    (tmp_path / "both.py").write_text(script)
    torchrun(4, tmp_path / "both.py")

    for name in ("{}.jsonl", "{}/probe_passkey.jsonl", "{}/result.json"):
        assert (tmp_path / name.format("split")).read_text() == (tmp_path / name.format("alone")).read_text()
    processes = json.loads((tmp_path / "split/manifest.json").read_text())["processes"]
    assert sorted((each["rank"], each["tp_size"]) for each in processes) == [(0, 2), (1, 2)]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["serve"], "only generate and eval"),
        (["chat"], "only generate and eval"),
        (["eval", "--out", "unused", "--tasks", "probes"], "a multiple of 2 processes, not 1"),
        (["eval", "--out", "unused", "model.device=cpu"], "neither model.device"),
    ],
)
def test_a_split_that_cannot_work_is_refused_by_name(capsys, command, message):
    assert main([*command, "model.tp_size=2"]) == 2
    assert message in capsys.readouterr().err
