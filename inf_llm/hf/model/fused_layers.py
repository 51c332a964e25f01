"""A decoding step of a Llama's layer, as two C calls around attention.

For a small model on a CPU, the stock layer's many small operators cost over half as much as reading its weights.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...kernels import layer_c
from ...linears.floats import FEW_TOKENS, MIN_WEIGHTS
from ...system.override import Method, Override, has_own_forward
from .hooks import NAME, attention

_FAMILIES = ("llama", "mistral", "qwen2", "smollm3")  # Their layers differ only within attention.


def fuse_layers(decoder: PreTrainedModel) -> list[Override]:
    config = decoder.config
    if config.model_type not in _FAMILIES or config.hidden_act != "silu":
        return []
    if config.hidden_size * config.intermediate_size < MIN_WEIGHTS:
        return []
    home = f"transformers.models.{config.model_type}.modeling_{config.model_type}"
    layers = [layer for layer in decoder.layers if type(layer).__module__ == home and not has_own_forward(layer)]
    return [Override(layer, "forward", partial(_forward, layer)) for layer in layers]


def _forward(layer: nn.Module, stock: Method, x: Tensor, /, *args: object, **kwargs: Any) -> object:
    is_small_step = x.is_cpu and x.dtype == torch.float32 and x.shape[1] == 1 and x.shape[0] <= FEW_TOKENS
    is_plain = not (layer.training or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    weights = _weights_of(layer) if is_small_step and is_plain and NAME in kwargs else None
    out = layer_c.step(x, weights, partial(_attend, layer.self_attn, kwargs)) if weights else None
    return stock(x, *args, **kwargs) if out is None else out


def _attend(module: Any, options: dict[str, Any], *projected: Tensor) -> Tensor:
    q, k, v = (each.view(each.shape[0], -1, 1, module.head_dim) for each in projected)
    return attention(module, q, k, v, **options)[0]


def _weights_of(layer: Any) -> layer_c.Weights | None:
    """None if a part has been replaced or hooked, as by an adapter. That can happen at any time."""
    home = type(layer).__module__
    own, mlp = layer.self_attn, layer.mlp
    if not (_is_stock(own, home, "Attention") and _is_stock(mlp, home, "MLP")):
        return None
    norms = [layer.input_layernorm, layer.post_attention_layernorm]
    linears = [own.q_proj, own.k_proj, own.v_proj, own.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    are_stock = (
        all(_is_stock(linear, nn.Linear.__module__, "Linear") for linear in linears)
        and all(_is_stock(norm, home, "RMSNorm") for norm in norms)
        and _is_stock(mlp.act_fn, "transformers.activations", "SiLUActivation")
    )
    if not are_stock or nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return None
    return layer_c.Weights(
        norms=[norm.weight for norm in norms],
        epsilons=[norm.variance_epsilon for norm in norms],
        matrices=[linear.weight for linear in linears],
        biases=[linear.bias for linear in linears],
    )


def _is_stock(module: nn.Module, home: str, kind: str) -> bool:
    """Its class is that `kind` of the Python module `home`, and no one but we has stepped into its calls."""
    if has_own_forward(module) or module._forward_hooks or module._forward_pre_hooks:
        return False
    return type(module).__module__ == home and type(module).__name__.endswith(kind)
