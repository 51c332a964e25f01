import pytest
import torch
from tiny import logits_of, make_model, random_ids

from inf_llm import GreedySearch, patch_settings, unpatch_hf
from inf_llm.hf import loading
from inf_llm.linears import int8
from inf_llm.run_config import RunConfig


@pytest.mark.parametrize("in_integers", [False, True])
def test_eight_bit_weights_stay_close_to_the_stock_model_and_batch_as_rows(
    model_dir, tokenizer, monkeypatch, in_integers
):
    pytest.importorskip("torchao")
    monkeypatch.setattr(int8, "_has_integer_products", lambda: in_integers)
    model, ids = loading.load_model(RunConfig(path=model_dir, quantization="int8", device="cpu")), random_ids(40)
    layer = model.model.layers[0].mlp.up_proj
    assert (int8.is_int8(layer.weight), patch_settings(model).type) == (True, "inf-llm")
    searcher = GreedySearch(model, tokenizer)
    together, alone = searcher.score(input_ids=[ids, ids[:20]])[1], searcher.score(input_ids=[ids[:20]])[0]
    assert together == pytest.approx(alone, abs=0.05)
    for x in (torch.randn(2, 64), torch.randn(40, 64)):
        torch.testing.assert_close(layer(x), x @ layer.weight.dequantize().T, atol=0.05, rtol=0.02)
    exact = logits_of(make_model(max_position_embeddings=1024), ids)
    errors = [
        (logits - exact).norm() / exact.norm() for logits in (logits_of(model, ids), logits_of(unpatch_hf(model), ids))
    ]
    assert 0 < errors[0] < 1.2 * errors[1] < 0.15


@pytest.mark.parametrize(
    ("width", "has_bf16", "dtype"), [(64, True, "float32"), (8192, True, "bfloat16"), (8192, False, "float32")]
)
def test_a_large_model_stays_in_bf16_where_that_is_quicker(tmp_path, monkeypatch, width, has_bf16, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    config = make_model().config
    config.hidden_size, config.dtype = width, torch.bfloat16
    config.save_pretrained(tmp_path)
    assert loading.resolve_dtype(RunConfig(path=str(tmp_path), device="cpu")) == dtype


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 768, 36), (1, 72, 8), (1, 72, 7), (3, 256, 8)])
def test_products_of_integers_are_exact(tokens, inputs, outputs):
    generator = torch.Generator().manual_seed(0)
    x, weights = (torch.randint(-128, 128, (rows, inputs), generator=generator) for rows in (tokens, outputs))
    assert torch.equal(int8._products(x.to(torch.int8), weights.to(torch.int8)), (x @ weights.T).int())
