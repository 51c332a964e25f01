"""Linear layers on oneDNN or linear.c. PyTorch sends fp32 products to MKL, which is tuned for Intel's processors."""

from __future__ import annotations

import functools
import math
import platform
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch
from torch import Tensor

from ..kernels.compiler import compiled
from .int8 import FEW_TOKENS

_MIN_WEIGHTS = 2**16  # Below this, the call's overhead outweighs the gain.
_is_on = ContextVar("onednn", default=False)


def rerouted(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """None outside `on_onednn`, and for anything but fp32 on a CPU."""
    if not (_is_on.get() and weight.is_cpu and weight.dtype == x.dtype == torch.float32):
        return None
    if x.numel() <= FEW_TOKENS * x.shape[-1]:
        return _for_few(x, weight, bias)
    return _linear(x, weight, bias)


def suits_onednn(weight: Tensor, setting: bool | None) -> bool:
    """By default only on AMD processors, where MKL is slower."""
    is_wanted = _is_amd() if setting is None else setting
    return is_wanted and weight.numel() >= _MIN_WEIGHTS and _works()


@contextmanager
def on_onednn(wanted: bool) -> Iterator[None]:
    """In this thread only."""
    token = _is_on.set(wanted and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu"))
    try:
        yield
    finally:
        _is_on.reset(token)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x.contiguous(), weight, bias, "none", [], "")


def _for_few(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a few tokens, reading the weights is the cost."""
    outputs, inputs = weight.shape
    fits = x.is_cpu and x.shape[-1] == inputs and weight.is_contiguous()
    kernel = compiled("linear.c") if fits else None
    if kernel is None:
        return _in_slices(x, weight, bias)
    x = x.contiguous()
    out = x.new_empty((*x.shape[:-1], outputs))
    counts = x.numel() // inputs, inputs, outputs, torch.get_num_threads()
    if kernel(struct.pack("3P4q", x.data_ptr(), weight.data_ptr(), out.data_ptr(), *counts)):  # A Call.
        return _in_slices(x, weight, bias)
    return out if bias is None else out + bias


def _in_slices(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The quickest way with PyTorch's own kernels: a slice of the weights for each thread."""
    slices = weight.unflatten(0, (math.gcd(len(weight), torch.get_num_threads()), -1))
    parts = torch.bmm(x.reshape(1, -1, x.shape[-1]).expand(len(slices), -1, -1), slices.mT)
    out = parts.transpose(0, 1).reshape(*x.shape[:-1], -1)
    return out if bias is None else out + bias


@functools.cache
def _is_amd() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (cpuinfo.read_text() if cpuinfo.exists() else platform.processor())


@functools.cache
def _works() -> bool:
    """The operator is private to PyTorch, so it has to prove itself."""
    weight = torch.arange(12, dtype=torch.float32, device="cpu").view(3, 4)
    try:
        return torch.equal(_linear(weight, weight, weight[0, :3]), weight @ weight.T + weight[0, :3])
    except (AttributeError, RuntimeError):
        return False
