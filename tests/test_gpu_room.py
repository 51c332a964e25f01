"""What is admitted to a GPU fits it. The simulated card's free memory follows what the cache holds."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from simulated_gpu import SimulatedGpu
from test_simulated_gpu import generated, on_cpu, on_gpu
from tiny import assert_same, random_ids
from transformers import LlamaConfig

from inf_llm import GreedySearch
from inf_llm.cache.layer import PagedLayer
from inf_llm.cli import main
from inf_llm.hf.patching import graphs
from inf_llm.kernels import compiler, quantized
from inf_llm.linears.quantized import _product_on
from inf_llm.system.machine import _group_limit

CARD = 3 * 2**20


@pytest.fixture
def gpu(monkeypatch):
    return SimulatedGpu(monkeypatch)


@pytest.fixture
def held(gpu, monkeypatch):
    """The bytes that all pages and indexes take on the card."""
    layers, make = [], PagedLayer.__init__

    def noted(layer, *args):
        make(layer, *args)
        layers.extend([layer] * (layer.device.type == "cuda"))

    def held():
        return sum(layer.device_bytes for layer in layers)

    monkeypatch.setattr(PagedLayer, "__init__", noted)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (CARD - held(), CARD))
    return held


def test_earlier_rows_make_way_for_the_index_of_later_ones(gpu, held, tokenizer):
    settings = dict(memory="full", reread=0)
    searcher, plain = (GreedySearch(model, tokenizer) for model in (on_gpu(gpu, **settings), on_cpu(**settings)))
    texts = [random_ids(2500, seed) for seed in range(3)]
    with gpu:
        start, contexts, residents = searcher.prefill("A"), [], []
        for ids in texts:
            contexts.append(searcher.prefill(input_ids=ids, context=start))
            residents.append(start.history.store.pools[0].resident)
            assert held() <= CARD - CARD // 16
        actual = [searcher.score(["and more"], context=context) for context in contexts]
        contexts.clear()  # The pool shrinks, on the device.
    assert residents[0] is None
    assert residents[1] > residents[2] > 1
    for ids, scores in zip(texts, actual, strict=True):
        assert_same(scores, plain.score(["and more"], context=plain.prefill(input_ids=ids, context=plain.prefill("A"))))


def test_a_row_whose_index_cannot_fit_is_refused_before_it_is_read(gpu, held, tokenizer):
    searcher = GreedySearch(on_gpu(gpu, memory="full", reread=0), tokenizer)
    with gpu, pytest.raises(MemoryError, match="GPU memory"):
        searcher.prefill(input_ids=random_ids(31_000))
    assert held() == 0


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--card-gb 24 --tokens 8000", ["exactly", "15.0 GiB", "1.1", "yes"]),
        ("--card-gb 24 --tokens 131072", ["memory=skim", "yes"]),
        ("--card-gb 80 --tokens 131072", ["with lookups", "19.7", "yes"]),
        ("--card-gb 24 --tokens 1000000 model.memory=full", ["no: this needs"]),
        ("--card-gb 12 --tokens 100", ["no: the weights"]),
        ("--card-gb 12 --tokens 100 model.quantization=int4", ["4.7 GiB", "yes"]),
    ],
)
def test_doctor_plans_a_run_from_the_config_alone(tmp_path, capsys, monkeypatch, words, expected):
    """Llama 3 8B has 8.03 billion weights, and for a token 128 KiB of keys and values and 22 KiB of index."""
    shape = dict(hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8)
    LlamaConfig(**shape, vocab_size=128256, max_position_embeddings=8192, dtype="bfloat16").save_pretrained(tmp_path)
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda layer, x: x.new_zeros(*x.shape[:-1], layer.out_features))
    assert main(["doctor", "--model", str(tmp_path), *words.split()]) == 0
    said = capsys.readouterr().out
    assert [part for part in expected if part not in said] == [], said


def test_a_card_is_no_use_without_a_length(model_dir, capsys):
    assert main(["doctor", "--model", model_dir, "--card-gb", "24"]) == 2
    assert "--tokens" in capsys.readouterr().err


def test_the_counts_of_a_decoding_step():
    pytest.importorskip("triton")
    script = Path(__file__).parents[1] / "benchmark/gpu_counts.py"
    lines = subprocess.check_output([sys.executable, script, "kernels", "overflow", "replays"], text=True).splitlines()
    exact, body, _, step, waits, replays = (list(json.loads(line).values()) for line in lines)
    assert exact[1] == body[1] == ["SDPA"]
    assert step[0] <= 12
    programs = [count for name, count in step[1] if name in ("attention_kernel", "join_kernel")]
    assert len(programs) == 4
    assert min(programs) >= 132
    assert waits == [{"0": 70}]
    assert replays[1] >= 0.85 * replays[0] > 40


def test_each_store_records_on_its_own_stream(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: (object(), device))
    gc.collect()
    before = len(graphs._recordings)
    models = [on_gpu(gpu, reread=0) for _ in range(2)]
    for model in models:
        generated(model, gpu)
    assert len({each.stream for each in graphs._recordings.values()}) == before + 2


def test_a_line_says_that_offloaded_blocks_turn_graphs_off(gpu, caplog):
    generated(on_gpu(gpu, offload=True), gpu)
    assert caplog.text.count("without CUDA graphs: some blocks lie in host memory") == 1


def test_quantized_weights_run_without_triton(gpu, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "inf_llm.kernels.quantized_triton", None)
    monkeypatch.delattr("inf_llm.kernels.quantized_triton", raising=False)
    with gpu:
        assert _product_on.__wrapped__(torch.device("cuda:0")) is quantized.product
    assert "Triton's cannot" in caplog.text


@pytest.mark.parametrize(
    ("listing", "files", "limit"),
    [
        ("0::/slurm/job/step", {"slurm/job/memory.max": 500, "slurm/job/step/memory.max": "max"}, 500),
        ("0::/a/b", {"a/memory.max": 900, "a/b/memory.max": 700}, 700),
        ("0::/", {"memory.max": 300}, 300),
        ("5:cpu:/x\n4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": 200}, 200),
        ("4:memory:/docker/id", {"memory/memory.limit_in_bytes": 100}, 100),
        ("0::/user.slice", {"user.slice/memory.max": "max"}, None),
    ],
)
def test_the_limit_of_the_process_s_own_control_group(tmp_path, listing, files, limit):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": listing}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert _group_limit(tmp_path) == limit


def test_macos_links_no_second_openmp(monkeypatch):
    commands = []

    def refuse(command, source):
        commands.append(command)
        raise OSError("no compiler")

    monkeypatch.setattr(compiler.platform, "system", lambda: "Darwin")
    monkeypatch.setattr(compiler, "_load", refuse)
    compiler.build("linear.c")
    assert [command[command.index("-fopenmp") - 1] for command in commands if "-fopenmp" in command] == ["-Xclang"]
