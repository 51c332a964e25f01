"""Linear layers with 8-bit weights on a CPU. torchao's own are quick only under torch.compile."""

from __future__ import annotations

import functools
import struct

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..kernels.compiler import compiled

FEW_TOKENS = 8


def is_int8(weight: Tensor) -> bool:
    """Whether torchao holds it as integers with a scale for each row, and would round the inputs likewise."""
    if type(weight).__name__ != "Int8Tensor" or not weight.is_cpu:
        return False
    fields = vars(weight)
    is_plain = all(fields.get(name) is None for name in ("act_quant_scale", "act_pre_scale"))
    return is_plain and fields.get("act_quant_kwargs") is not None and fields["scale"].numel() == weight.shape[0]


def int8_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    integers = vars(weight)["qdata"]
    scales = vars(weight)["scale"].flatten()
    tokens = x.reshape(-1, x.shape[-1])
    if _has_integer_products():
        out = _in_integers(tokens, integers, scales)
    elif len(tokens) <= FEW_TOKENS and x.shape[-1] % 16 == 0:
        out = torch._weight_int8pack_mm(tokens.bfloat16(), integers, scales.bfloat16())
    else:
        out = linear(tokens.float(), integers.float()) * scales
    out = out.to(x.dtype).view(*x.shape[:-1], -1)
    return out if bias is None else out + bias


def _in_integers(tokens: Tensor, integers: Tensor, scales: Tensor) -> Tensor:
    """Each token is rounded with a scale of its own, so that no row of a batch affects another."""
    own_scales = tokens.abs().amax(-1, keepdim=True).float().clamp_min(1e-8) / 127
    rounded = (tokens / own_scales).round_().to(torch.int8)
    return (_products(rounded, integers) * scales).mul_(own_scales)


def _products(tokens: Tensor, weights: Tensor) -> Tensor:
    """int8 [T, inputs] and [outputs, inputs] -> int32 [T, outputs]. A lone token has a kernel of ours."""
    outputs, inputs = weights.shape
    fits = tokens.shape == (1, inputs) and weights.is_contiguous()
    if fits and (kernel := compiled("linear_int8.c", INPUTS=inputs)):
        token = tokens.contiguous()
        out = torch.empty(1, outputs, dtype=torch.int32, device="cpu")
        pointers = (token.data_ptr(), weights.data_ptr(), out.data_ptr())
        if not kernel(struct.pack("3P3q", *pointers, inputs, outputs, torch.get_num_threads())):  # A Call.
            return out
    return torch._int_mm(tokens, weights.T)


@functools.cache
def _has_integer_products() -> bool:
    """Without these instructions, PyTorch multiplies integers in a plain loop."""
    return bool(torch.cpu._is_vnni_supported())
