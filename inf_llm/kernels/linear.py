"""Linear layers on oneDNN or linear.c. PyTorch sends fp32 products to MKL, which is tuned for Intel's processors."""

from __future__ import annotations

import functools
import math
import platform
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch
from torch import Tensor, nn

from .compiler import compiled
from .int8 import FEW_TOKENS, int8_linear, is_int8

_MIN_WEIGHTS = 2**16  # Below this, the call's overhead outweighs the gain.
_is_on = ContextVar("onednn", default=False)


def linear_forward(module: nn.Linear, stock: Callable[..., Tensor], input: Tensor) -> Tensor:
    """Stands in for a layer's `stock` forward. For fp32 weights it differs from that only inside `on_onednn`."""
    weight = module.weight
    if not input.numel():
        return stock(input)
    if type(weight) is not nn.Parameter:
        is_ours = is_int8(weight) and not torch.is_grad_enabled()
        return int8_linear(input, weight, module.bias) if is_ours else stock(input)
    if not (_is_on.get() and weight.is_cpu and weight.dtype == input.dtype == torch.float32):
        return stock(input)
    is_few = input.numel() <= FEW_TOKENS * input.shape[-1]
    return (_for_few if is_few else _linear)(input, weight, module.bias)


def worth_moving(model: nn.Module, setting: bool | None) -> list[nn.Linear]:
    """The model's 8-bit linear layers, and its large ones: by default only on AMD processors, where MKL is slower."""
    uses_onednn = (_is_amd() if setting is None else setting) and _works()
    linears = [module for module in model.modules() if type(module) is nn.Linear and module.weight.is_cpu]
    return [each for each in linears if is_int8(each.weight) or (uses_onednn and each.weight.numel() >= _MIN_WEIGHTS)]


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
    if not (kernel := fits and compiled("linear.c")):
        return _in_slices(x, weight, bias)
    x, out = x.contiguous(), x.new_empty((*x.shape[:-1], outputs))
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
