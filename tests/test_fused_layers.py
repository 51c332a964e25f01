"""A decoding step through layer.c, against the model's own layers."""

import copy
import os
import shutil
from functools import cache

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from tiny import SMALL, assert_same, cache_kwarg, make_model, random_ids
from transformers import DynamicCache

from inf_llm import patch_hf, unpatch_hf
from inf_llm.kernels import compiler, layer_c

pytestmark = pytest.mark.skipif(not shutil.which(os.environ.get("CC", "cc").split()[0]), reason="no C compiler")
WIDE = dict(intermediate_size=1024)


@pytest.fixture
def fused(monkeypatch):
    """Grows by one for each layer that the kernel serves."""
    calls, real = [], layer_c._packed
    monkeypatch.setattr(layer_c, "_packed", lambda weights: calls.append(1) or real(weights))
    return calls


@torch.no_grad()
def decoded(model, rows=1, length=12):
    ids = torch.tensor(random_ids(rows * (length + 3))).view(rows, -1)
    kept = cache_kwarg(model, DynamicCache())
    pieces = ids.split([length, 1, 1, 1], 1)
    return torch.cat([model(piece, logits_to_keep=1, **kept).logits for piece in pieces], 1)


@pytest.mark.parametrize("rows", [1, 5, 8, 9])
@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", dict(mlp_bias=True, attention_bias=True)), ("mistral", {}), ("qwen2", {}), ("smollm3", {})],
)
def test_a_few_rows_decode_as_in_the_stock_model(fused, family, options, rows):
    model = make_model(family, rms_norm_eps=0.01, **WIDE, **options)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.1)
    expected = decoded(model, rows)
    assert_same(decoded(patch_hf(model, **SMALL), rows), expected)
    assert len(fused) == (6 if rows <= 8 else 0)


def test_past_the_budget_it_changes_nothing(fused):
    model = make_model(**WIDE)
    expected = decoded(patch_hf(model, **SMALL, onednn=False), length=200)
    assert not fused
    assert_same(decoded(copy.deepcopy(patch_hf(model, **SMALL)), length=200), expected)
    assert fused
    assert "forward" not in vars(unpatch_hf(model).model.layers[0])


def double(module, args, output):
    return 2 * output


def transpose_in_memory(layer):
    weight = layer.mlp.up_proj.weight
    weight.data = weight.data.T.contiguous().T


def skip(layer):
    stock = layer.forward
    layer.forward = lambda x, **options: x + 0 * stock(x, **options)


CHANGES = {
    "a hook": lambda layer: layer.mlp.down_proj.register_forward_hook(double),
    "a hook on a norm": lambda layer: layer.input_layernorm.register_forward_hook(double),
    "a hook before": lambda layer: layer.mlp.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "another forward": lambda layer: setattr(layer.mlp, "forward", torch.tanh),
    "another forward of a projection": lambda layer: setattr(layer.mlp.up_proj, "forward", layer.mlp.gate_proj.forward),
    "another activation": lambda layer: setattr(layer.mlp, "act_fn", torch.nn.ReLU()),
    "no projection": lambda layer: setattr(layer.self_attn, "o_proj", torch.nn.Identity()),
    "no feed-forward": lambda layer: setattr(layer, "mlp", torch.nn.Identity()),
    "an adapter": lambda layer: inject_adapter_in_model(
        LoraConfig(target_modules=["v_proj"], init_lora_weights=False), layer
    ).eval(),
    "strided weights": transpose_in_memory,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_is_changed_after_patching_runs_its_own_code(fused, change):
    stock, patched = make_model(**WIDE), patch_hf(make_model(**WIDE), **SMALL)
    for model in (stock, patched):
        torch.manual_seed(1)
        CHANGES[change](model.model.layers[0])
    assert_same(decoded(patched), decoded(stock))
    assert len(fused) == 3


@pytest.mark.parametrize("change", [skip, CHANGES["another forward of a projection"]], ids=["layer", "projection"])
def test_a_forward_that_was_replaced_before_patching_still_runs(fused, change):
    model = make_model(**WIDE)
    change(model.model.layers[0])
    expected = decoded(model)
    assert_same(decoded(patch_hf(model, **SMALL, onednn=True)), expected)
    assert len(fused) == 3


def test_a_hook_on_every_module_sees_every_module():
    model, seen = patch_hf(make_model(**WIDE), **SMALL), []
    with torch.no_grad(), torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(torch.tensor([[5]]))
    assert model.model.layers[0].mlp.up_proj in seen


def test_gradients_reach_the_weights_of_a_single_step():
    model = patch_hf(make_model(**WIDE), **SMALL)
    with torch.enable_grad():
        model(torch.tensor([[5]])).logits.sum().backward()
    assert model.model.layers[0].mlp.up_proj.weight.grad.any()


def test_without_a_compiler_the_layers_run(monkeypatch, fused):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(layer_c, "compiled", cache(compiler.compiled.__wrapped__))
    model = make_model(**WIDE)
    expected = decoded(model)
    assert_same(decoded(patch_hf(model, **SMALL)), expected)
    assert not fused
