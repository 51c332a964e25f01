"""Launches quantized.c. Its twin is quantized.py."""

from __future__ import annotations

import struct

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import quantized as twin
from .compiler import compiled, fail
from .quantized import GROUP, TILE, Packed

_CALL = struct.Struct("4P4q")


def product(x: Tensor, weight: Packed) -> Tensor:
    """[T, inputs] -> fp32 [T, outputs]. The tokens are rounded too, since integers multiply several times faster."""
    kernel = compiled("quantized.c", BITS=weight.bits)
    if kernel is None:
        return twin.product(twin.rounded(x), weight)
    tokens, inputs = x.shape
    tiles, groups = weight.integers.shape[:2]
    x = (pad(x, (0, -inputs % GROUP)) if inputs % GROUP else x).float().contiguous()
    out = x.new_empty((tokens, tiles * TILE))
    pointers = map(Tensor.data_ptr, (x, weight.integers, weight.factors, out))
    call = _CALL.pack(*pointers, tokens, groups, tiles, torch.get_num_threads())
    if status := kernel(call) if inputs == weight.inputs else 1:
        fail(status, f"a layer takes {weight.inputs} inputs, not {inputs}")
    return out[:, : weight.outputs].contiguous() if weight.outputs % TILE else out
