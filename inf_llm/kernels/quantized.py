"""Matrices of 8-bit or 4-bit integers, and their products with tokens. The twin of the fused kernels."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from .pages import tile_elements

GROUP = 64  # Inputs that share a scale. With one for a whole token, its few huge channels would round the rest away.
TILE = 16  # Outputs whose weights lie side by side.


class Packed(NamedTuple):
    """A weight is its integer times its group's scale and, with 4 bits, plus its group's offset.

    `integers` [tiles, groups, lines, TILE, 4] has four adjacent inputs of each output in a line. With 4 bits, the low
    halves of its bytes hold a group's first 32 inputs. `factors` [tiles, groups, 1 or 2, TILE] are bfloat16.
    """

    integers: Tensor
    factors: Tensor
    outputs: int
    inputs: int

    @property
    def bits(self) -> int:
        return 8 if self.factors.shape[2] == 1 else 4

    @property
    def nbytes(self) -> int:
        return self.integers.nbytes + self.factors.nbytes

    def to(self, device: torch.device) -> Packed:
        return self._replace(integers=self.integers.to(device), factors=self.factors.to(device))


def pack(weight: Tensor, bits: int) -> Packed:
    """From [outputs, inputs], a few rows at a time."""
    outputs, inputs = weight.shape
    tiles = -(-outputs // TILE)
    groups = -(-inputs // GROUP)
    integers = weight.new_empty((tiles, groups, 2 * bits, TILE, 4), dtype=torch.int8)
    factors = weight.new_empty((tiles, groups, 8 // bits, TILE), dtype=torch.bfloat16)
    for some in _some_tiles(tiles, inputs, weight.device):
        rows = weight[some.start * TILE : some.stop * TILE].float()
        if len(rows) % TILE or inputs % GROUP:
            rows = pad(rows, (0, -inputs % GROUP, 0, -len(rows) % TILE))
        own, own_factors = (_in_8_bits if bits == 8 else _in_4_bits)(rows.reshape(-1, TILE, groups, GROUP))
        integers[some].view(torch.int32)[..., 0] = own.view(torch.int32).permute(0, 2, 3, 1)
        factors[some] = own_factors.permute(0, 2, 3, 1)
    return Packed(integers, factors, outputs, inputs)


def rows_of(weight: Packed, numbers: Tensor) -> Tensor:
    """These rows [N] as floats: [N, inputs]."""
    integers = weight.integers[numbers // TILE, :, :, numbers % TILE].flatten(2)
    factors = weight.factors[numbers // TILE, :, :, numbers % TILE].float()
    if weight.bits == 8:
        rows = integers * factors
    else:
        rows = torch.cat([integers & 15, (integers >> 4) & 15], -1) * factors[..., :1] + factors[..., 1:]
    return rows.flatten(1)[:, : weight.inputs]


def rounded(x: Tensor) -> Tensor:
    """Tokens [T, inputs] as a CPU multiplies them: each group as 8-bit integers with a scale of its own."""
    groups = pad(x.float(), (0, -x.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    scales = groups.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return ((groups * scales.reciprocal()).round() * scales).flatten(1)[:, : x.shape[1]]


def product(x: Tensor, weight: Packed) -> Tensor:
    """[T, inputs] -> [T, outputs]. Only a few rows are ever held as floats."""
    numbers = torch.arange(weight.outputs, device=x.device)
    tiles = _some_tiles(len(weight.integers), weight.inputs, x.device)
    parts = (numbers[some.start * TILE : some.stop * TILE] for some in tiles)
    return torch.cat([linear(x, rows_of(weight, part).to(x.dtype)) for part in parts], 1)


def _some_tiles(tiles: int, inputs: int, device: torch.device) -> list[slice]:
    count = max(tile_elements(device) // 4 // (TILE * inputs), 1)
    return [slice(first, first + count) for first in range(0, tiles, count)]


def _in_8_bits(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-30).bfloat16()
    return (groups / scales.float()).round_().clamp_(-127, 127).to(torch.int8), scales


def _in_4_bits(groups: Tensor) -> tuple[Tensor, Tensor]:
    offsets = groups.amin(-1, keepdim=True).bfloat16()
    above = groups - offsets.float()
    scales = (above.amax(-1, keepdim=True) / 15).clamp_min(1e-30).bfloat16()
    low, high = above.div_(scales.float()).round_().clamp_(0, 15).to(torch.int8).chunk(2, -1)
    return low | (high << 4), torch.cat([scales, offsets], -1)
