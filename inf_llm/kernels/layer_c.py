"""Launches layer.c. Its twin is the model's own layer."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .compiler import compiled

_WEIGHTS = struct.Struct("Pd" * 2 + "2P2q" * 7)
_ARGUMENTS = struct.Struct("6P2q")

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # q, k and v [B, 1, channels] -> as many channels as q.


class Weights(NamedTuple):
    """`norms` stand before and after attention. `matrices` and `biases` are of q, k, v, o, gate, up and down."""

    norms: Sequence[Tensor]
    epsilons: Sequence[float]
    matrices: Sequence[Tensor]
    biases: Sequence[Tensor | None]


def step(x: Tensor, weights: Weights, attend: Attend) -> Tensor | None:
    """A layer's output for x [B, 1, channels]. None, before anything is attended, if the kernel does not serve it."""
    kernel = compiled("layer.c") if _fits(x, weights) else None
    if kernel is None:
        return None
    rows, _, width = x.shape
    packed = _packed(weights)
    scratch = x.new_empty(rows * (width + 2 * weights.matrices[-1].shape[1]))

    def launch(attended: Tensor | None, outs: Sequence[Tensor]) -> None:
        addresses = map(_address, (x, attended, *outs, scratch))
        kernel(packed + _ARGUMENTS.pack(*addresses, rows, torch.get_num_threads()))

    q, k, v = (x.new_empty(rows, 1, matrix.shape[0]) for matrix in weights.matrices[:3])
    launch(None, (q, k, v))
    attended = attend(q, k, v).float().reshape(q.shape).contiguous()
    out = torch.empty_like(x)
    launch(attended, [out] * 3)
    return out


def _fits(x: Tensor, weights: Weights) -> bool:
    """The kernel trusts every size."""
    width = x.shape[-1]
    queries, keys, inner = (weights.matrices[number].shape[0] for number in (0, 1, 4))
    attention = [(queries, width), (keys, width), (keys, width), (width, queries)]
    shapes = [*attention, (inner, width), (inner, width), (width, inner)]
    expected = [(x, (x.shape[0], 1, width)), *zip(weights.matrices, shapes, strict=True)]
    expected += [(norm, (width,)) for norm in weights.norms]
    expected += [(bias, shape[:1]) for bias, shape in zip(weights.biases, shapes, strict=True) if bias is not None]
    is_aligned = not (width % 16 or queries % 16 or inner % 16 or keys % 4)
    return is_aligned and all(each.shape == shape and _is_plain(each) for each, shape in expected)


def _is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and x.dtype == torch.float32 and x.is_contiguous()


def _packed(weights: Weights) -> bytes:
    fields: list[float] = []
    for norm, epsilon in zip(weights.norms, weights.epsilons, strict=True):
        fields += norm.data_ptr(), epsilon
    for matrix, bias in zip(weights.matrices, weights.biases, strict=True):
        fields += matrix.data_ptr(), _address(bias), *matrix.shape
    return _WEIGHTS.pack(*fields)


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()
