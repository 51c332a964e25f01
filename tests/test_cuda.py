"""A GPU must give what the CPU gives."""

import pytest
import torch
from tiny import SMALL, left_pad, make_model, random_ids

from inf_llm import Document, GreedySearch, PieceStore, patch_hf, quantize

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("fattn", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, dict(offload=True), dict(offload=False), dict(repr_topk=2), dict(type="stream-llm")], ids=str
)
def test_scores_equal_the_cpus(tokenizer, settings, fattn):
    rows, scores = [random_ids(300), random_ids(40, 1)], []
    for device in ("cpu", "cuda"):
        model = patch_hf(make_model().to(device), **SMALL, **settings, index_bits=4, fattn=fattn and device == "cuda")
        scores.append(GreedySearch(model, tokenizer).score(input_ids=rows, start=[270, 5]))
    torch.testing.assert_close(*scores, atol=1e-3, rtol=0)


@pytest.mark.parametrize("fattn", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_finite(dtype, fattn):
    model = patch_hf(make_model().to("cuda", dtype), **SMALL, fattn=fattn)
    batch = {name: x.cuda() for name, x in left_pad([random_ids(300), random_ids(1)]).items()}
    output = model.generate(**batch, max_new_tokens=20, output_logits=True, return_dict_in_generate=True)
    assert torch.stack(output.logits).isfinite().all()


@pytest.mark.parametrize("fattn", [False, True])
def test_graphs_give_the_same_tokens(tokenizer, fattn, caplog, monkeypatch):
    replays, replay, replies = [], torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    for graphs in (False, True):
        searcher = GreedySearch(patch_hf(make_model().cuda(), **SMALL, fattn=fattn, graphs=graphs), tokenizer)
        replies.append(searcher.generate(input_ids=[random_ids(n, n) for n in (300, 9, 141)], max_new_tokens=70))
        assert bool(replays) == graphs
    assert replies[0] == replies[1]
    assert "without CUDA graphs" not in caplog.text


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantized_weights_score_as_on_the_cpu_and_decode_in_graphs(tokenizer, kind, caplog):
    models = (patch_hf(quantize(make_model().to(device), kind), **SMALL) for device in ("cpu", "cuda"))
    on_cpu, on_gpu = (GreedySearch(model, tokenizer) for model in models)
    torch.testing.assert_close(*(each.score(input_ids=[random_ids(60)]) for each in (on_cpu, on_gpu)), atol=0.3, rtol=0)
    assert on_gpu.generate(input_ids=[random_ids(60)], max_new_tokens=20)
    assert "without CUDA graphs" not in caplog.text


@pytest.mark.parametrize("in_a_folder", [False, True])
def test_pieces_come_back_to_the_device(tokenizer, in_a_folder, tmp_path):
    model = patch_hf(make_model().cuda(), **SMALL, pieces=PieceStore(tmp_path if in_a_folder else None))
    first, again = (GreedySearch(model, tokenizer).prefill(input_ids=random_ids(300)) for _ in range(2))
    assert again.stats().tokens_reused > 200
    torch.testing.assert_close(again.logits, first.logits, atol=1e-3, rtol=0)


def test_stored_files_cross_from_the_cpu(tokenizer, tmp_path):
    on_cpu, on_gpu = (patch_hf(make_model().to(device), **SMALL) for device in ("cpu", "cuda"))
    text = "a long text to read. " * 11
    GreedySearch(on_cpu, tokenizer).save_context(GreedySearch(on_cpu, tokenizer).prefill(text), tmp_path / "context")
    searcher = GreedySearch(on_gpu, tokenizer)
    assert searcher.load_context(tmp_path / "context").stats().tokens == len(text)
    Document.read(on_cpu, tokenizer, text).save(tmp_path / "document")
    assert Document.load(tmp_path / "document", on_gpu, tokenizer).ask("What?", 2)[0].sources
