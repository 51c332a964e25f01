"""A patched model runs the model's own code, however and whenever a user has changed it."""

import functools

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from tiny import SMALL, assert_same, cache_kwarg, make_model, random_ids
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache
from transformers.models.llama import modeling_llama as llama

from inf_llm import patch_hf

WIDE = dict(intermediate_size=1024)  # So that the linear layers take the quicker route.
QUICK = dict(SMALL, onednn=True)


def decoded(model):
    ids = torch.tensor([random_ids(15)])
    kept = cache_kwarg(model, DynamicCache())
    return torch.cat([model(part, logits_to_keep=1, **kept).logits for part in ids.split([12, 1, 1, 1], 1)], 1)


def halved(forward):
    @functools.wraps(forward)
    def changed(*args, **kwargs):
        output = forward(*args, **kwargs)
        (output if isinstance(output, torch.Tensor) else output[0]).mul_(0.5)
        return output

    return changed


CLASSES = [nn.Linear, llama.LlamaMLP, llama.LlamaRMSNorm, llama.LlamaDecoderLayer, llama.LlamaModel]


@pytest.mark.parametrize("is_first", [True, False], ids=["before patching", "after"])
@pytest.mark.parametrize(
    ("owner", "name"), [*((kind, "forward") for kind in CLASSES), (nn.functional, "linear")], ids=str
)
def test_code_that_is_replaced_on_a_class_runs(monkeypatch, owner, name, is_first):
    stock, model = make_model(**WIDE), make_model(**WIDE)
    unchanged = decoded(stock)
    if not is_first:
        patch_hf(model, **QUICK)
    monkeypatch.setattr(owner, name, halved(getattr(owner, name)))
    if is_first:
        patch_hf(model, **QUICK)
    expected = decoded(stock)
    assert (expected - unchanged).abs().max() > 0.01
    assert_same(decoded(model), expected)


def test_a_mode_sees_every_linear_layer():
    class Halving(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (halved(func) if func is nn.functional.linear else func)(*args, **(kwargs or {}))

    stock, model = make_model(**WIDE), patch_hf(make_model(**WIDE), **QUICK)
    with Halving():
        assert_same(decoded(model), decoded(stock))


def transpose_in_memory(layer):
    weight = layer.mlp.up_proj.weight
    weight.data = weight.data.T.contiguous().T


CHANGES = {
    "a hook": lambda layer: layer.mlp.down_proj.register_forward_hook(lambda _, args, output: 2 * output),
    "another forward": lambda layer: setattr(layer.mlp.up_proj, "forward", layer.mlp.gate_proj.forward),
    "an adapter": lambda layer: inject_adapter_in_model(
        LoraConfig(target_modules=["up_proj"], init_lora_weights=False), layer
    ).eval(),
    "strided weights": transpose_in_memory,
}


@pytest.mark.parametrize("is_first", [True, False], ids=["before patching", "after"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_is_changed_runs_its_own_code(change, is_first):
    stock, model = make_model(**WIDE), make_model(**WIDE)
    if not is_first:
        patch_hf(model, **QUICK)
    for each in (stock, model):
        torch.manual_seed(1)
        CHANGES[change](each.model.layers[0])
    if is_first:
        patch_hf(model, **QUICK)
    assert_same(decoded(model), decoded(stock))


def test_gradients_reach_the_weights_of_a_single_step():
    model = patch_hf(make_model(**WIDE), **QUICK)
    with torch.enable_grad():
        model(torch.tensor([[5]])).logits.sum().backward()
    assert model.model.layers[0].mlp.up_proj.weight.grad.any()
