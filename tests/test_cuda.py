"""A GPU must give what the CPU gives."""

import pytest
import torch
from tiny import FAMILIES, SMALL, WRAPPERS, left_pad, make_model, random_ids

from inf_llm import Document, GreedySearch, PieceStore, patch_hf, quantize

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def logits_of_a_reply(model, rows, **options):
    batch = {name: x.to(model.device) for name, x in left_pad(rows).items()}
    output = model.generate(**batch, max_new_tokens=24, output_logits=True, return_dict_in_generate=True, **options)
    return torch.stack(output.logits).float().cpu()


def assert_replies_as_on_the_cpu(family, settings, **options):
    models = (patch_hf(make_model(family).to(device), **SMALL, **settings) for device in ("cpu", "cuda"))
    on_cpu, on_gpu = (logits_of_a_reply(model, [random_ids(200), random_ids(21, 1)], **options) for model in models)
    torch.testing.assert_close(on_gpu, on_cpu, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", [*FAMILIES, *WRAPPERS])
def test_each_family_replies_as_on_the_cpu(family):
    assert_replies_as_on_the_cpu(family, dict(index_bits=0, reread=0))


@pytest.mark.parametrize(
    "settings",
    [
        dict(memory="index"),
        dict(memory="skim"),
        dict(lookup="paper"),
        dict(type="infinite-lm"),
        dict(offload=True, max_cached_block=4),
        dict(offload=True, pin_memory=False),
    ],
    ids=str,
)
def test_each_way_replies_as_on_the_cpu(settings):
    assert_replies_as_on_the_cpu("llama", dict(settings, index_bits=4))


def test_blocks_in_a_folder_reply_as_on_the_cpu(tmp_path):
    assert_replies_as_on_the_cpu("llama", dict(offload_dir=str(tmp_path), index_bits=4))


def test_beams_reply_as_on_the_cpu():
    assert_replies_as_on_the_cpu("llama", dict(index_bits=4), num_beams=3)


def test_gradients_equal_the_cpus():
    gradients = []
    for device in ("cpu", "cuda"):
        model = patch_hf(make_model().to(device), **SMALL, index_bits=4)
        ids = torch.tensor([random_ids(120)], device=device)
        with torch.enable_grad():
            model(ids, labels=ids).loss.backward()
        gradients.append([parameter.grad.cpu() for parameter in model.parameters()])
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)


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
    assert logits_of_a_reply(model, [random_ids(300), random_ids(1)]).isfinite().all()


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
