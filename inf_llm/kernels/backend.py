"""The choice between the fused kernels and their torch twins."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from . import choice, choice_c, spans, spans_c
from .attention import Geometry
from .choice import Choice, Stored
from .pages import Blocks, Pages, Scattered, Spans, to_device
from .rope import Rope
from .spans import Partial

logger = logging.getLogger("inf_llm")


@dataclass(frozen=True)
class Backend:
    """One that can `collect` pages reads those on the host by itself."""

    attend_spans: Callable[[Tensor, Tensor, Spans, Pages, Geometry, Tensor | None], Tensor]
    attend_near: Callable[[Tensor, Tensor, Spans, Pages, Geometry], Partial]
    choose_blocks: Callable[[Tensor, Tensor, Tensor, Blocks, Stored], Choice]
    attend_far: Callable[[Tensor, Tensor, Spans, Pages, Geometry, Partial], Tensor]
    collect: Callable[[Tensor, Scattered], tuple[Tensor, Pages]] | None = None


TORCH = Backend(spans.attend_spans, spans.attend_near, choice.choose_blocks, spans.attend_far)
C = Backend(spans_c.attend_spans, spans_c.attend_near, choice_c.choose_blocks, spans_c.attend_far)


def choose_backend(fattn: bool | None, q: Tensor) -> Backend:
    """Fused kernels where they work, unless `fattn` says otherwise. They have no backward pass."""
    if fattn is False or torch.is_grad_enabled():
        return TORCH
    return _fused_if_possible(bool(fattn), q.device, q.dtype, q.shape[-1])


@functools.cache
def _fused_if_possible(forced: bool, device: torch.device, dtype: torch.dtype, head_dim: int) -> Backend:
    if device.type != "cuda" and not (forced and os.environ.get("TRITON_INTERPRET") == "1"):
        if device.type == "cpu":
            return C
        if forced:
            logger.warning("fattn has no effect: the fused kernels need a CPU or a CUDA device")
        return TORCH
    try:
        backend = _triton(device, head_dim)
        _try_out(backend, device, dtype, head_dim)
    except Exception as error:  # A missing compiler, an old driver and a broken install each raise their own.
        if forced:
            raise ValueError(f"fattn=true asks for the Triton kernels, but they cannot run: {error}") from error
        logger.warning("attention runs on PyTorch's kernels, since Triton's cannot: %s", error)
        return TORCH
    return backend


def _triton(device: torch.device, head_dim: int) -> Backend:
    if head_dim > 256:
        raise ValueError(f"heads of size {head_dim} are larger than 256")
    if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0)):
        raise ValueError("they need an NVIDIA GPU of compute capability 8.0 or more")
    from . import choice_triton, overflow_triton, spans_triton

    return Backend(
        spans_triton.attend_spans,
        spans_triton.attend_near,
        choice_triton.choose_blocks,
        spans_triton.attend_far,
        overflow_triton.collect,
    )


def _try_out(backend: Backend, device: torch.device, dtype: torch.dtype, head_dim: int) -> None:
    """Triton builds its launcher at the first launch, and only then finds that it has no C compiler."""
    pages = Pages((1, 16, head_dim), dtype, lambda shape, dtype: torch.zeros(shape, dtype=dtype, device=device))
    pages.resize(1, ())
    geometry = Geometry(1, 1, head_dim, Rope(torch.zeros(head_dim // 2, device="cpu")), 1.0)
    one = Spans([1], [1], 0, to_device([[0, 1, 1, 0, 0]], device))
    backend.attend_spans(pages.planes[0][0, :, :1], to_device([[[0]]], device), one, pages, geometry, None)
