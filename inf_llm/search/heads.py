"""The index of a text: the keys of the few heads that do a model's retrieval, as int8."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.attention import Geometry

MAX_HEADS = 6
_BYTES_PER_TOKEN = 900
_KEYS_AT_ONCE = 2**13


class Head(NamedTuple):
    layer: int
    number: int


def kv_head(head: Head, layers: Sequence[Geometry]) -> Head:
    layer = layers[head.layer]
    return Head(head.layer if layer.owner is None else layer.owner, head.number // (layer.heads // layer.kv_heads))


def kv_heads(heads: Sequence[Head], layers: Sequence[Geometry]) -> list[Head]:
    return sorted({kv_head(head, layers) for head in heads})


def max_kv_heads(head_dim: int) -> int:
    return min(max(_BYTES_PER_TOKEN // (head_dim + 2), 1), MAX_HEADS)


def check_heads(stored: Sequence[Sequence[int]], layers: Sequence[Geometry]) -> list[Head]:
    heads = [Head(*head) for head in stored]
    valid = {Head(layer, index) for layer, geometry in enumerate(layers) for index in range(geometry.heads)}
    if not heads or not valid.issuperset(heads):
        raise ValueError("it names heads that this model does not have")
    return [Head(*map(int, head)) for head in heads]


def quantise(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Keys [K, T, D] as int8, and their scales [K, T]."""
    scales = (keys.abs().amax(-1) / 126).clamp_min(1e-4).half()
    return (keys / scales[..., None]).round().to(torch.int8), scales


@dataclass(frozen=True)
class HeadIndex:
    """Head i reads row `rows[i]` of each part. A part is `quantise`'s result for whole blocks; scale 0 is padding."""

    heads: Sequence[Head]
    rows: Sequence[int]
    block_size: int
    parts: tuple[tuple[Tensor, Tensor], ...] = ()

    @classmethod
    def empty(cls, heads: Sequence[Head], layers: Sequence[Geometry], block_size: int) -> HeadIndex:
        return cls(heads, [kv_heads(heads, layers).index(kv_head(head, layers)) for head in heads], block_size)

    @property
    def nbytes(self) -> int:
        return sum(keys.nbytes + scales.nbytes for keys, scales in self.parts)

    def with_parts(self, *parts: tuple[Tensor, Tensor]) -> HeadIndex:
        return replace(self, parts=self.parts + parts)

    def head(self, tokens: int) -> HeadIndex:
        parts = []
        for keys, scales in self.parts:
            if tokens > 0:
                parts.append((keys[:, :tokens], scales[:, :tokens]))
            tokens -= keys.shape[1]
        return replace(self, parts=tuple(parts))

    def export(self) -> dict[str, Tensor]:
        return {
            name: torch.cat(x, 1) for name, x in zip(("keys", "scales"), zip(*self.parts, strict=True), strict=True)
        }

    def restored(self, keys: Tensor, scales: Tensor, tokens: int, layers: Sequence[Geometry]) -> HeadIndex:
        expected = (max(self.rows) + 1, tokens, layers[self.heads[0].layer].head_dim)
        if (keys.shape, keys.dtype, scales.shape) != (expected, torch.int8, expected[:2]):
            raise ValueError("its index does not fit its text")
        return self.with_parts((keys, scales))

    def shares(self, queries: Tensor) -> Tensor:
        """For queries [heads, L, D], the largest share of one's attention that a block would get: [heads, N]."""
        at_once, shares = max(_KEYS_AT_ONCE // self.block_size, 1) * self.block_size, []
        for own, row in zip(queries, self.rows, strict=True):
            masses = []
            for part in self.parts:
                for keys, scales in zip(part[0][row].split(at_once), part[1][row].float().split(at_once), strict=True):
                    z = (own @ keys.float().T).mul_(scales).masked_fill_(scales == 0, -torch.inf)
                    masses.append(z.unflatten(-1, (-1, self.block_size)).logsumexp(-1))
            shares.append(torch.cat(masses, -1).softmax(-1).amax(0))
        return torch.stack(shares)
