"""Tokens times a matrix of integers, on a GPU. Its twin is quantized.py. Weights become floats only in registers."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from .quantized import GROUP, TILE, Packed


@triton.jit(do_not_specialize=["tokens"])
def product_kernel(
    x: tl.tensor,  # [tokens, inputs]
    integers: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,  # [tokens, outputs]
    tokens: int,
    inputs: int,
    outputs: int,
    groups: int,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    output = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    channel = tl.arange(0, GROUP)
    is_token = token[:, None] < tokens
    is_output = output[None, :] < outputs
    stored = channel % (GROUP * BITS // 8)
    in_group = (stored // 4 * TILE * 4 + stored % 4)[:, None] + (output % TILE * 4)[None, :]  # [GROUP, OUTPUTS]
    total = tl.zeros((TOKENS, OUTPUTS), tl.float32)
    for group in range(groups):
        number = (output // TILE * groups + group)[None, :]
        own_factors = factors + number * (TILE * 8 // BITS) + (output % TILE)[None, :]
        weights = tl.load(integers + number * (TILE * GROUP * BITS // 8) + in_group, is_output, 0).to(tl.int32)
        scales = tl.load(own_factors, is_output, 0.0).to(tl.float32)
        if BITS == 4:
            weights = (weights >> (channel // (GROUP // 2) * 4)[:, None]) & 15
            values = weights.to(tl.float32) * scales + tl.load(own_factors + TILE, is_output, 0.0).to(tl.float32)
        else:
            values = weights.to(tl.float32) * scales
        place = (group * GROUP + channel)[None, :]
        own = tl.load(x + token[:, None] * inputs + place, is_token & (place < inputs), 0.0)  # [TOKENS, GROUP]
        total = tl.dot(own, values.to(own.dtype), total, input_precision="ieee")
    tl.store(out + token[:, None] * outputs + output[None, :], total.to(out.dtype.element_ty), is_token & is_output)


def product_options(bits: int, tokens: int) -> dict[str, int]:
    """Few tokens get narrow tiles, so that there are enough programs to read the weights at full speed."""
    tiles = {"TOKENS": 16, "OUTPUTS": 32} if tokens <= 16 else {"TOKENS": 64, "OUTPUTS": 64, "num_warps": 8}
    return {"BITS": bits, "GROUP": GROUP, "TILE": TILE, **tiles}


def product(x: Tensor, weight: Packed) -> Tensor:
    """[T, inputs] -> [T, outputs]."""
    tokens, inputs = x.shape
    if inputs != weight.inputs:
        raise ValueError(f"a layer takes {weight.inputs} inputs, not {inputs}")
    out = x.new_empty((tokens, weight.outputs))
    options = product_options(weight.bits, tokens)
    grid = triton.cdiv(tokens, options["TOKENS"]), triton.cdiv(weight.outputs, options["OUTPUTS"])
    sizes = tokens, inputs, weight.outputs, weight.integers.shape[1]
    with torch.cuda.device_of(x):
        product_kernel[grid](x.contiguous(), weight.integers, weight.factors, out, *sizes, **options)
    return out
