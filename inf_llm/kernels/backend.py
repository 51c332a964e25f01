"""The choice between the Triton kernels and their torch twins."""

from __future__ import annotations

import functools
import importlib.util
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .attention import Geometry, attend_spans
from .index import KeyIndex
from .mass import block_mass
from .pages import Pages, Span

logger = logging.getLogger("inf_llm")


@dataclass(frozen=True)
class Backend:
    attend_spans: Callable[[Sequence[Tensor], Sequence[Span], Pages, Geometry], list[Tensor]]
    block_mass: Callable[[Tensor, Pages | KeyIndex, Tensor, float | None], Tensor]


TORCH = Backend(attend_spans, block_mass)


def choose_backend(fattn: bool | None, q: Tensor) -> Backend:
    """Triton on CUDA, unless `fattn` says otherwise. The kernels have no backward pass, so gradients must be off."""
    if fattn is False or (fattn is None and not q.is_cuda) or torch.is_grad_enabled():
        return TORCH
    return _triton_if_possible(bool(fattn), q.device, q.shape[-1])


@functools.cache
def _triton_if_possible(forced: bool, device: torch.device, head_dim: int) -> Backend:
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        logger.warning("fattn has no effect: the Triton kernels need a CUDA device")
        return TORCH
    if importlib.util.find_spec("triton") is None:
        obstacle = "triton is not installed"
    elif head_dim > 256:
        obstacle = f"heads of size {head_dim} are larger than 256"
    elif device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0)):
        obstacle = "they need an NVIDIA GPU of compute capability 8.0 or more"
    else:
        from .attention_triton import attend_spans as attend_in_triton
        from .mass_triton import block_mass as mass_in_triton

        return Backend(attend_in_triton, mass_in_triton)
    if forced:
        raise ValueError(f"fattn=true asks for the Triton kernels, but {obstacle}")
    return TORCH
