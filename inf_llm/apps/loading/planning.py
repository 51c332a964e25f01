"""How a row would be read and what it would take, worked out before any weights are loaded."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import nn
from transformers import PreTrainedModel

from ...attention.store import Layout, Store
from ...cache.allocators import HOST, in_memory
from ...cache.footprint import MemoryEstimate
from ...hf.patching.patch import Patch
from ...kernels.quantized import GROUP
from ...linears.quantized import bits_of_matrices
from ...rows.memory import footprint_of, require_room_for
from ...rows.ways.ladder import ways_for
from ...run_config import RunConfig
from ...system.machine import as_if_on_a_card, device_memory
from .models import resolve_placement, without_weights

_GIB = 2**30


@dataclass(frozen=True)
class Plan:
    """A `refusal` says why the rows would not be admitted."""

    read_by: str
    weight_bytes: int
    cache: MemoryEstimate
    refusal: str | None

    def in_words(self) -> dict[str, str]:
        places = {"on the GPU": self.cache.device, "in RAM": self.cache.host, "on disk": self.cache.disk}
        cache = ", ".join(f"{size / _GIB:.2f} GiB {where}" for where, size in places.items() if size >= _GIB / 100)
        return {
            "a row is read": self.read_by,
            "weights": f"{self.weight_bytes / _GIB:.1f} GiB",
            "cache": cache or "under 0.01 GiB",
            "it fits": f"no: {self.refusal}" if self.refusal else "yes",
        }


def plan_for(run: RunConfig, tokens: int, rows: int, card_bytes: int | None) -> Plan:
    """On one GPU of that size with nothing else on it; with no size, on the device that the model would get here."""
    if card_bytes is None:
        placement = resolve_placement(run)
        device = torch.device(placement.device.replace("auto", "cuda:0"))
        run = replace(run, dtype=placement.dtype)
        card_bytes = device_memory(device)[1] if device.type == "cuda" else 0
    else:
        device = torch.device("cuda:0")
    model = without_weights(run)
    dtype = model.dtype
    weights = _weight_bytes(model, run.quantization)
    patch = Patch(_of_zeros(model), run.settings)
    layout = _moved(patch.layout(), device, dtype, weights)
    with as_if_on_a_card(max(card_bytes - weights, 0), card_bytes) if card_bytes else nullcontext():
        store = Store(layout, patch.config)
        ways = ways_for(store)
        additions = [range(tokens)] * rows
        refusal = "the weights alone are larger than the card" if 0 < card_bytes < weights else None
        try:
            require_room_for(store, ways, additions)
        except MemoryError as error:
            refusal = refusal or str(error)
        cache = MemoryEstimate.of(footprint_of(store, ways, additions))
    return Plan(ways.at(tokens).in_words, weights, cache, refusal)


def _weight_bytes(model: PreTrainedModel, quantization: str | None) -> int:
    sizes = {weight: weight.nbytes for weight in model.parameters()}
    for weight, bits in bits_of_matrices(model, quantization) if quantization else ():
        factor_bytes = 2 * 8 // bits
        sizes[weight] = weight.numel() * bits // 8 + weight.numel() // GROUP * factor_bytes
    return sum(sizes.values())


def _of_zeros(model: PreTrainedModel) -> PreTrainedModel:
    """It can run, and so show how it attends. All weights share memory that is never written, and so never taken."""
    zeros = in_memory(HOST)((max(weight.numel() for weight in model.parameters()),), torch.float32)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(zeros[: weight.numel()].view(weight.shape), requires_grad=False))
        for name, buffer in module.named_buffers(recurse=False):
            dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
            setattr(module, name, torch.zeros(buffer.shape, dtype=dtype))
    return model


def _moved(layout: Layout, device: torch.device, dtype: torch.dtype, weight_bytes: int) -> Layout:
    return replace(
        layout,
        devices=[device] * len(layout.devices),
        dtype=dtype,
        recurrent={name: (shape, device) for name, (shape, _) in layout.recurrent.items()},
        weight_bytes=weight_bytes if device.type == "cuda" else 0,
    )
