"""Linear layers on oneDNN. PyTorch sends fp32 products to MKL, which is tuned for Intel's processors only."""

from __future__ import annotations

import functools
import math
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

_MIN_WEIGHTS = 2**16  # Below this, the call's overhead outweighs the gain.
FEW_TOKENS = 8


class _OneDnnLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        plain = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == x.dtype == torch.float32
        if not plain or not x.numel() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            return nn.functional.linear(x, weight, self.bias)
        return (_in_slices if x.numel() <= FEW_TOKENS * x.shape[-1] else _linear)(x, weight, self.bias)


def worth_moving(model: nn.Module, setting: bool | None) -> list[nn.Module]:
    """The model's large linear layers. By default only on AMD processors, where MKL is the slower choice."""
    if not ((_is_amd() if setting is None else setting) and _works()):
        return []
    return [m for m in model.modules() if type(m) is nn.Linear and m.weight.is_cpu and m.weight.numel() >= _MIN_WEIGHTS]


@contextmanager
def on_onednn(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Change the modules' class for a while; their weights stay as they are."""
    moved = [module for module in modules if type(module) is nn.Linear]
    try:
        for module in moved:
            object.__setattr__(module, "__class__", _OneDnnLinear)
        yield
    finally:
        for module in moved:
            object.__setattr__(module, "__class__", nn.Linear)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x.contiguous(), weight, bias, "none", [], "")


def _in_slices(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a few tokens, reading the weights is the cost, and this is quickest: a slice of them for each thread."""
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
    weight = torch.arange(12.0, device="cpu").view(3, 4)
    try:
        return torch.equal(_linear(weight, weight, weight[0, :3]), weight @ weight.T + weight[0, :3])
    except (AttributeError, RuntimeError):
        return False
