"""Linear layers of floats, where PyTorch's own route is slow on a CPU.

It sends fp32 products to MKL, which is tuned for Intel's processors. And it multiplies halves slowly where the
processor has no instructions for them.
"""

from __future__ import annotations

import functools
import math
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..kernels.calls import Call
from ..kernels.compiler import compiled
from ..system.machine import multiplies_halves

FEW_TOKENS = 8
_HALVES = (torch.bfloat16, torch.float16)
MIN_WEIGHTS = 2**16  # Below this, the call's overhead outweighs the gain.
_ROWS_AT_ONCE = 2048
_CALL = Call("linear.c")
_is_on = ContextVar("rerouting", default=False)


def has_quicker_route(weight: Tensor, onednn: bool | None) -> bool:
    if not (type(weight) is torch.nn.Parameter and weight.is_cpu and weight.numel() >= MIN_WEIGHTS):
        return False
    if weight.dtype in _HALVES:
        return not multiplies_halves(weight.dtype)
    return _is_amd() if onednn is None else onednn


def rerouted(x: Tensor, weight: Tensor, bias: Tensor | None, onednn: bool | None) -> Tensor | None:
    """None where PyTorch's route is to be taken. The model may have been moved or cast since it was patched."""
    if not (type(weight) is torch.nn.Parameter and weight.is_cpu and weight.dtype == x.dtype and x.numel()):
        return None
    is_few = x.numel() <= FEW_TOKENS * x.shape[-1]
    if x.dtype in _HALVES and not (is_few or torch.is_grad_enabled()):
        return _through_fp32(x, weight, bias)
    if not (_is_on.get() and x.dtype == torch.float32):
        return None
    if is_few:
        return _for_few(x, weight, bias)
    return _linear(x, weight, bias) if (onednn or _onednn_pays()) and _works() else None


@contextmanager
def rerouting(wanted: bool) -> Iterator[None]:
    """Of fp32 layers, in this thread only."""
    token = _is_on.set(wanted and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu"))
    try:
        yield
    finally:
        _is_on.reset(token)


def _through_fp32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Sums of halves are kept in fp32 anyway, so this rounds no differently."""
    wide = x.float()
    out = torch.cat([linear(wide, rows.float()) for rows in weight.split(_ROWS_AT_ONCE)], -1)
    return (out if bias is None else out + bias).to(x.dtype)


def _onednn_pays() -> bool:
    """It beats MKL by using AVX-512, which MKL leaves idle on AMD's processors."""
    return bool(torch.cpu._is_avx512_supported())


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
    tokens = x.numel() // inputs
    threads = torch.get_num_threads()
    if kernel(_CALL.pack(x=x, weight=weight, out=out, tokens=tokens, inputs=inputs, outputs=outputs, threads=threads)):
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
