import copy

import pytest
import torch
from tiny import SMALL, assert_same, logits_of, make_model, random_ids
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

from inf_llm import Document, GreedySearch, patch_hf, quantize
from inf_llm.apps.loading import models as loading
from inf_llm.apps.loading import placement
from inf_llm.kernels import quantized, quantized_c
from inf_llm.linears.quantized import QuantizedWeight
from inf_llm.run_config import RunConfig


@pytest.mark.parametrize(("bits", "steps"), [(8, 254), (4, 15)])
def test_no_weight_moves_by_more_than_half_a_step(bits, steps):
    matrix = torch.rand(37, 150, generator=torch.Generator().manual_seed(0)) * 2 - 1
    matrix[3] = 0
    restored = quantized.rows_of(quantized.pack(matrix, bits), torch.arange(37))
    assert (restored - matrix).abs().max() < 1.05 / steps
    assert not restored[3].any()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("has_compiler", [True, False])
def test_a_token_is_multiplied_alike_in_any_company(bits, has_compiler, monkeypatch):
    torch.manual_seed(0)
    weight, x = quantized.pack(torch.randn(40, 130) / 9, bits), torch.randn(19, 130)
    x[0, 5] = 1e4  # It spoils only its own group.
    expected = quantized.rounded(x) @ quantized.rows_of(weight, torch.arange(40)).T
    assert (quantized.rounded(x) - x)[0, 64:].abs().max() < 0.02
    monkeypatch.setattr(quantized_c, *(("twin", None) if has_compiler else ("compiled", lambda *_, **__: None)))
    for count in (1, 8, 9, 19):
        torch.testing.assert_close(quantized_c.product(x[:count], weight), expected[:count], atol=1e-3, rtol=1e-5)
    x[1, 70], x[2, 3] = torch.nan, torch.inf
    assert quantized_c.product(x[:4], weight).isfinite().any(1).tolist() == [True, False, False, True]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v3", "granitemoehybrid", "mixtral"])
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_a_quantized_model_is_the_stock_one_with_its_weights_rounded(family, kind, monkeypatch):
    model, twin, ids = quantize(make_model(family), kind), make_model(family), random_ids(30)
    for weight, own in zip(twin.parameters(), model.parameters(), strict=True):
        weight.copy_(own)
    assert isinstance(model.get_input_embeddings().weight, QuantizedWeight)
    monkeypatch.setattr(quantized_c, "product", quantized.product)  # It leaves the tokens as they are.
    assert_same(logits_of(patch_hf(copy.deepcopy(model), **SMALL), ids), logits_of(twin, ids))


@pytest.mark.parametrize(("kind", "limit"), [("int8", 0.05), ("int4", 0.5)])
def test_a_command_loads_it_and_a_ninth_row_changes_no_other(model_dir, tokenizer, kind, limit):
    model = loading.load_model(RunConfig(path=model_dir, quantization=kind, device="cpu"))
    rows = [random_ids(20, seed) for seed in range(9)]
    exact = logits_of(make_model(max_position_embeddings=1024), rows[0])
    assert 0 < (logits_of(model, rows[0]) - exact).norm() / exact.norm() < limit
    alone, eight, nine = (
        GreedySearch(model, tokenizer).generate(input_ids=rows[:n], max_new_tokens=9) for n in (1, 8, 9)
    )
    assert (nine[:8], nine[:1]) == (eight, alone)


def test_what_cannot_be_quantized_is_refused(model):
    with pytest.raises(ValueError, match="before it is patched"):
        quantize(model)
    with pytest.raises(ValueError, match="unknown quantization 'int3'"):
        quantize(make_model(), "int3")
    with pytest.raises(ValueError, match="cannot be changed"):
        quantize(make_model()).lm_head.weight.add_(1)


@pytest.mark.parametrize(
    ("width", "has_bf16", "dtype"), [(64, True, "float32"), (8192, True, "bfloat16"), (8192, False, "float32")]
)
def test_a_large_model_stays_in_bf16_where_that_is_quicker(tmp_path, monkeypatch, width, has_bf16, dtype):
    monkeypatch.setattr(placement, "multiplies_halves", lambda _: has_bf16)
    config = make_model().config
    config.hidden_size, config.dtype = width, torch.bfloat16
    config.save_pretrained(tmp_path)
    assert loading.resolve_placement(RunConfig(path=str(tmp_path), device="cpu")).dtype == dtype


def test_what_was_stored_under_torchaos_rounding_opens_under_ours(tokenizer, tmp_path):
    earlier = make_model()
    quantize_(earlier, Int8DynamicActivationInt8WeightConfig())
    Document.read(earlier, tokenizer, "Ada keeps bees.", skim=True).save(tmp_path / "notes")
    assert Document.load(tmp_path / "notes", quantize(make_model()), tokenizer).text == "Ada keeps bees."
    with pytest.raises(ValueError, match="another model"):
        Document.load(tmp_path / "notes", quantize(make_model(seed=1)), tokenizer)
