"""Digests of a model's weights that training changes, and that moving, casting and quantizing do not."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from ...linears.quantized import QuantizedWeight, sample_of
from .identity import plain_tensors

_HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_ADAPTER_SWITCHES = ("active_adapters", "disable_adapters", "scaling")


def weight_digests(model: nn.Module) -> dict[str, str]:
    """One for each way of rounding. A model and its cast to half precision agree in at least one.

    Weights that another library has quantized give one digest of their integers, since their floats are gone.
    """
    samples = list(_samples(model))
    tuned = (module for module in model.modules() if hasattr(module, "base_layer"))
    switches = {repr([getattr(module, name, None) for name in _ADAPTER_SWITCHES]).encode() for module in tuned}
    if all(sample.is_floating_point() and sample.element_size() > 1 for sample in samples):
        rounded = {name: [sample.to(dtype) for sample in samples] for name, dtype in _HALVES.items()}
    else:
        rounded = {"integers": [sample for sample in samples if sample.element_size() == 1]}
    return {name: _digest({*map(_bytes_of, own), *switches}) for name, own in rounded.items()}


def _samples(model: nn.Module) -> Iterator[Tensor]:
    for module in model.modules():
        with align_module_device(module):  # For weights that accelerate has offloaded.
            for weight in module.parameters(recurse=False):
                if isinstance(weight, QuantizedWeight):
                    yield weight.sample
                else:
                    whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight  # Of all ranks.
                    yield from map(sample_of, plain_tensors(whole))


def _bytes_of(sample: Tensor) -> bytes:
    return sample.view(torch.uint8).numpy().tobytes()


def _digest(parts: set[bytes]) -> str:
    """Neither the weights' names nor their order count, since transformers changes those."""
    return hashlib.sha256(b"".join(sorted(parts))).hexdigest()[:32]
