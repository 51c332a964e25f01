"""Linear layers with 8-bit weights on a CPU. torchao's own are quick only under torch.compile."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn.functional import linear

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
    return (torch._int_mm(rounded, integers.T) * scales).mul_(own_scales)


@functools.cache
def _has_integer_products() -> bool:
    """Without these instructions, PyTorch multiplies integers in a plain loop."""
    return bool(torch.cpu._is_vnni_supported())
