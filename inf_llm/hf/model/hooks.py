"""The hook-in: the model's own rotation is switched off, and its attention calls come to us."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from ...system.override import Keywords
from .latent import attend_latents, keep_latents

NAME = "inf_llm"  # Of the attention implementation, and of the keyword that carries a Handler down to it.


class Handler(Protocol):
    """Serves one forward pass. It travels in the call's keywords, so no state is global."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: Keywords) -> Tensor: ...


class UnsupportedModelError(ValueError):
    def __init__(self, model: object, reason: str) -> None:
        super().__init__(f"inf_llm cannot patch {type(model).__name__}: {reason}")


def find_decoder(model: nn.Module) -> PreTrainedModel:
    """The module that owns the text layers."""
    stacks = (module for module in model.modules() if "layers" in module._modules)
    found = [module for module in stacks if "input_ids" in parameters(type(module).forward)]
    if len(found) != 1:
        raise UnsupportedModelError(model, "it has no single stack of layers with a shared rotary position embedding")
    return found[0]


def cache_keyword(decoder: nn.Module) -> str:
    return "cache" if "cache" in parameters(type(decoder).forward) else "past_key_values"


@functools.cache
def parameters(forward: Callable[..., object]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def whole_queries(decoder: nn.Module) -> Keywords:
    """Given a count, Gemma 4 would cut the queries of its last layers to the positions whose logits are wanted."""
    return {"logits_to_keep": None} if "logits_to_keep" in parameters(type(decoder).forward) else {}


def rotary_of(decoder: nn.Module) -> nn.Module | None:
    return decoder._modules.get("rotary_emb")


def register_attention() -> None:
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, _keep_mask)


def select_attention(config: PreTrainedConfig, name: str | None) -> None:
    """The public setter would also switch the sub-configs."""
    register_attention()
    config._attn_implementation_internal = name


@contextmanager
def our_attention(decoder: PreTrainedModel) -> Iterator[None]:
    before = decoder.config._attn_implementation
    overrides = keep_latents(decoder)
    select_attention(decoder.config, NAME)
    try:
        yield
    finally:
        select_attention(decoder.config, before)
        for override in overrides:
            override.remove()


def no_rotation(
    module: nn.Module, args: object, output: Tensor | tuple[Tensor, Tensor]
) -> Tensor | tuple[Tensor, Tensor]:
    """A forward hook for the rotary embedding."""
    if isinstance(output, Tensor):
        return torch.ones_like(output)
    return torch.ones_like(output[0]), torch.zeros_like(output[1])


def attention(
    module: PreTrainedModel, query: Tensor, key: Tensor, value: Tensor, attention_mask: object = None, **options: Any
) -> tuple[Tensor, None]:
    handler: Handler | None = options.pop(NAME, None)
    if handler is None:
        raise RuntimeError(
            f"{type(module).__name__} ran outside its patched model's forward pass. If this model was built from a "
            "patched model's config, call patch_hf on it, or build it from a config that is loaded afresh"
        )
    options.setdefault("is_causal", getattr(module, "is_causal", True))
    if key is value and hasattr(module, "expand_kv"):
        attend = functools.partial(handler.attend, module.layer_idx, k=key, v=key, options=options)
        return attend_latents(module, query, key, attend), None
    return handler.attend(module.layer_idx, query, key, value, options), None


def _keep_mask(attention_mask: object = None, **_: object) -> object:
    return attention_mask
