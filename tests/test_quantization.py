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
    monkeypatch.setattr("inf_llm.linears.quantized._product_on", lambda _: quantized.product)  # It rounds no tokens.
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


CHANGES = {
    "in place": lambda model: model.lm_head.weight.add_(1),
    "a row": lambda model: model.lm_head.weight.__setitem__(3, 0),
    "a row of its data": lambda model: model.lm_head.weight.data.__setitem__(3, 0),
    "a view of a view": lambda model: model.lm_head.weight.T[:2].data.zero_(),
    "its data": lambda model: setattr(model.lm_head.weight, "data", torch.zeros(model.lm_head.weight.shape)),
    "as an output": lambda model: torch.zeros(model.lm_head.weight.shape, out=model.lm_head.weight),
    "more tokens": lambda model: model.resize_token_embeddings(300, mean_resizing=False),
    "fewer tokens": lambda model: model.resize_token_embeddings(200),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_quantized_weight_is_never_lost_in_silence(change):
    model = quantize(make_model()).to("cpu").float()
    before = logits_of(model, random_ids(5))
    with pytest.raises(ValueError, match="cannot be changed"):
        CHANGES[change](model)
    assert torch.equal(logits_of(model, random_ids(5)), before)


def test_a_quantized_weight_can_be_read():
    weight = quantize(make_model()).lm_head.weight
    floats = weight.floats()
    assert weight[3].tolist() == floats[3].tolist()
    assert torch.equal(weight.T.reshape(-1)[5:9].clone().add_(1), floats.T.reshape(-1)[5:9] + 1)


def test_reading_in_chunks_never_makes_a_float_copy_of_a_matrix(tokenizer, monkeypatch):
    searcher = GreedySearch(patch_hf(quantize(make_model()), **SMALL), tokenizer)
    copied = []
    floats = QuantizedWeight.floats
    monkeypatch.setattr(QuantizedWeight, "floats", lambda weight: copied.append(weight.shape) or floats(weight))
    searcher.generate(input_ids=[random_ids(40)], chunk_size=8, max_new_tokens=2)
    assert not copied


def test_an_id_out_of_range_is_refused():
    model = quantize(make_model(vocab_size=260))
    for token in (260, -1):
        with pytest.raises(IndexError):
            model(torch.tensor([[token]]))


def test_saving_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match="cannot be saved"):
        copy.deepcopy(quantize(make_model())).save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


FORMS = {"int8": quantize, "bfloat16": lambda model: model.bfloat16(), "float16": lambda model: model.half()}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("trained", ["model.layers.1.mlp.up_proj.weight", "model.embed_tokens.weight"])
def test_a_light_fine_tune_does_not_pass_for_its_base(form, trained, tokenizer, tmp_path):
    tuned = make_model()
    tuned.get_parameter(trained)[7] *= 1.02
    base, same, tuned = (FORMS[form](model) for model in (make_model(), make_model(), tuned))
    searcher = GreedySearch(patch_hf(base, **SMALL), tokenizer)
    searcher.save_context(searcher.prefill("Ada keeps bees."), tmp_path / "context")
    Document.read(make_model(), tokenizer, "Ada keeps bees.", skim=True).save(tmp_path / "notes")

    assert len(GreedySearch(patch_hf(same, **SMALL), tokenizer).load_context(tmp_path / "context")) > 0
    assert Document.load(tmp_path / "notes", same, tokenizer).text == "Ada keeps bees."
    with pytest.raises(ValueError, match="another model"):
        GreedySearch(patch_hf(tuned, **SMALL), tokenizer).load_context(tmp_path / "context")
    with pytest.raises(ValueError, match="another model"):
        Document.load(tmp_path / "notes", tuned, tokenizer)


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
