"""Tokens times a matrix of integers, on a GPU. Its twin is quantized.py. Weights become floats only in registers."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from .quantized import GROUP, TILE, Packed
from .spans_triton import LAUNCH_OPTIONS, LEAST_PROGRAMS


@triton.jit(do_not_specialize=["tokens"])
def product_kernel(
    x: tl.tensor,  # [tokens, inputs]
    words: tl.tensor,  # The integers, four bytes at a time: [tiles, groups, lines, TILE]
    factors: tl.tensor,
    out: tl.tensor,  # [splits, tokens, outputs]
    tokens: int,
    inputs: int,
    outputs: int,
    groups: int,
    split_size: int,  # In groups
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
    line = tl.arange(0, GROUP // 4)  # With 4 bits, the second half of these are the first again, for their high bits.
    in_group = (line % (2 * BITS) * TILE)[:, None] + (output % TILE)[None, :]
    shift = (line // (2 * BITS) * 4)[:, None, None] + (tl.arange(0, 4) * 8)[None, :, None]
    total = tl.zeros((TOKENS, OUTPUTS), tl.float32)
    first = tl.program_id(2) * split_size
    for group in range(first, tl.minimum(first + split_size, groups)):
        number = (output // TILE * groups + group)[None, :]
        own_factors = factors + number * (TILE * 8 // BITS) + (output % TILE)[None, :]
        packed = tl.load(words + number * (TILE * 2 * BITS) + in_group, is_output, 0)
        weights = tl.reshape(packed[:, None, :] >> shift, (GROUP, OUTPUTS))
        scales = tl.load(own_factors, is_output, 0.0).to(tl.float32)
        if BITS == 4:
            offsets = tl.load(own_factors + TILE, is_output, 0.0).to(tl.float32)
            values = (weights & 15).to(tl.float32) * scales + offsets
        else:
            values = weights.to(tl.int8).to(tl.float32) * scales
        place = (group * GROUP + channel)[None, :]
        own = tl.load(x + token[:, None] * inputs + place, is_token & (place < inputs), 0.0)  # [TOKENS, GROUP]
        total = tl.dot(own, values.to(own.dtype), total, input_precision="ieee")
    row = tl.program_id(2) * tokens + token
    tl.store(out + row[:, None] * outputs + output[None, :], total.to(out.dtype.element_ty), is_token & is_output)


def product_options(bits: int, tokens: int) -> dict[str, int]:
    """Few tokens get narrow tiles, so that there are enough programs to read the weights at full speed."""
    tiles = {"TOKENS": 16, "OUTPUTS": 16} if tokens <= 16 else {"TOKENS": 64, "OUTPUTS": 64, "num_warps": 8}
    return {"BITS": bits, "GROUP": GROUP, "TILE": TILE, **tiles, **LAUNCH_OPTIONS}


def product(x: Tensor, weight: Packed) -> Tensor:
    """[T, inputs] -> [T, outputs]."""
    tokens, inputs = x.shape
    if inputs != weight.inputs:
        raise ValueError(f"a layer takes {weight.inputs} inputs, not {inputs}")
    options = product_options(weight.bits, tokens)
    tiles = triton.cdiv(tokens, options["TOKENS"]), triton.cdiv(weight.outputs, options["OUTPUTS"])
    groups = weight.integers.shape[1]
    split_size = max(groups // triton.cdiv(LEAST_PROGRAMS, tiles[0] * tiles[1]), 1)  # A narrow matrix is split.
    splits = triton.cdiv(groups, split_size)
    out = x.new_empty((splits, tokens, weight.outputs), dtype=x.dtype if splits == 1 else torch.float32)
    tensors = x.contiguous(), weight.integers.view(torch.int32), weight.factors, out
    with torch.cuda.device_of(x):
        product_kernel[(*tiles, splits)](*tensors, tokens, inputs, weight.outputs, groups, split_size, **options)
    return out[0] if splits == 1 else out.sum(0).to(x.dtype)
