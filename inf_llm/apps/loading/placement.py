"""The device, dtype and quantization that a command's model gets on this machine."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from ...run_config import RunConfig
from ...system.machine import device_memory, multiplies_halves

_WEIGHTS_IN_A_LAYER = 12  # Times the square of its width, roughly.
_MANY_WEIGHTS = 10**9
_ROOM_FOR_WEIGHTS = 0.85  # Of a GPU's memory. The rest is for activations and the pages in use.


@dataclass(frozen=True)
class Placement:
    """`device` is "auto" for all of the GPUs, and `dtype` for the stored one."""

    device: str
    dtype: str
    quantization: str | None

    @classmethod
    def of(cls, run: RunConfig, config: PreTrainedConfig, stored_bytes: Callable[[], int]) -> Placement:
        device = resolve_device(run)
        quantization = run.quantization
        if quantization and device == "auto":
            device = "cuda:0"
        if quantization and device.startswith("mps"):
            device, quantization = _quantized_on_a_mac(run, device, stored_bytes())
        if device == "auto" and stored_bytes() <= _ROOM_FOR_WEIGHTS * device_memory(torch.device("cuda:0"))[0]:
            device = "cuda:0"  # Spread over several GPUs it would be no quicker, and would lose its graphs.
        dtype = run.dtype or (_dtype_on_a_cpu(config, bool(quantization)) if device == "cpu" else "auto")
        return cls(device, dtype, quantization)


def resolve_device(run: RunConfig) -> str:
    """Each process of a distributed launch takes one GPU; a lone process may use all."""
    if run.device in (None, "auto"):
        if not torch.cuda.is_available():
            return "mps" if torch.backends.mps.is_available() else "cpu"
        return f"cuda:{os.environ['LOCAL_RANK']}" if "LOCAL_RANK" in os.environ else "auto"
    try:
        torch.empty(0, device=run.device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"model.device={run.device} cannot be used: {error}") from error
    return str(run.device)


def _quantized_on_a_mac(run: RunConfig, device: str, stored_bytes: int) -> tuple[str, str | None]:
    """We have no kernel for Apple's GPU. It is far quicker than the CPU, so floats stay there if they fit."""
    fits = stored_bytes <= _ROOM_FOR_WEIGHTS * torch.mps.recommended_max_memory()
    return (device, None) if fits else ("cpu", run.quantization)


def _dtype_on_a_cpu(config: PreTrainedConfig, is_quantized: bool) -> str:
    """fp32 is the quickest, unless a large model is stored as bf16 and the processor can multiply that."""
    text = config.get_text_config()
    is_large = _WEIGHTS_IN_A_LAYER * text.num_hidden_layers * text.hidden_size**2 > _MANY_WEIGHTS
    stays = is_large and not is_quantized and config.dtype == torch.bfloat16 and multiplies_halves(torch.bfloat16)
    return "bfloat16" if stays else "float32"
