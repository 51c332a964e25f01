"""Quantizes a transformers model."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain
from typing import NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..linears.quantized import BITS, QuantizedWeight, quantize_weights
from ..settings.checks import reject_unknown
from ..system.machine import release_freed_memory
from .patching.patch import find_patch


def quantize(model: PreTrainedModel, kind: str = "int8") -> PreTrainedModel:
    """Hold its matrices as "int8" or "int4". Works in place, and returns it. On a CPU the rest becomes float32."""
    reject_unknown([kind], BITS, "quantization")
    if find_patch(model):
        raise ValueError("quantize a model before it is patched")
    if len({weight.device for weight in model.parameters()}) > 1:
        raise ValueError("only a model that is on one device can be quantized")
    return quantize_onto(model, kind, model.device, torch.float32 if model.device.type == "cpu" else model.dtype)


def quantize_onto(
    model: PreTrainedModel,
    kind: str,
    device: torch.device,
    dtype: torch.dtype,
    let_go: Callable[[Tensor], None] = lambda _: None,
) -> PreTrainedModel:
    if method := getattr(model, "quantization_method", None):
        raise ValueError(f"the model is already quantized, by {getattr(method, 'value', method)}")
    stored = model.dtype
    quantize_weights(model, kind, dtype, device, let_go)
    for rest in chain(model.parameters(), model.buffers()):
        if not isinstance(rest, QuantizedWeight):  # A copy, or it would keep its whole file mapped.
            rest.data = rest.data.to(device, dtype if rest.dtype == stored else rest.dtype, copy=True)
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            vars(part)["save_pretrained"] = _refuse_to_save
    release_freed_memory()
    return model


def _refuse_to_save(*args: object, **kwargs: object) -> NoReturn:
    raise ValueError("a quantized model cannot be saved; save it before, and quantize it when it is loaded")
