"""Launches quantized.c. Its twin is quantized.py."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import quantized as twin
from .calls import Call
from .compiler import compiled, fail
from .quantized import GROUP, TILE, Packed

_CALL = Call("quantized.c")


def product(x: Tensor, weight: Packed) -> Tensor:
    """[T, inputs] -> fp32 [T, outputs]. The tokens are rounded too, since integers multiply several times faster."""
    kernel = compiled("quantized.c", BITS=weight.bits)
    if kernel is None:
        return twin.product(twin.rounded(x), weight)
    tokens, inputs = x.shape
    tiles, groups = weight.integers.shape[:2]
    x = (pad(x, (0, -inputs % GROUP)) if inputs % GROUP else x).float().contiguous()
    out = x.new_empty((tokens, tiles * TILE))
    call = _CALL.pack(
        x=x,
        integers=weight.integers,
        factors=weight.factors,
        out=out,
        tokens=tokens,
        groups=groups,
        tiles=tiles,
        threads=torch.get_num_threads(),
    )
    if status := kernel(call) if inputs == weight.inputs else 1:
        fail(status, f"a layer takes {weight.inputs} inputs, not {inputs}")
    return out[:, : weight.outputs].contiguous() if weight.outputs % TILE else out
