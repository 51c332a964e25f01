"""The keys of the few heads that do a model's retrieval, as int8."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.attention import Geometry

BLOCK_SIZE = 32  # Tokens. Stored keys depend on it, so it is part of the file formats.
_KEYS_AT_ONCE = 2**12
_QUERIES_AT_ONCE = 32

Part = tuple[Tensor, Tensor]  # Keys [K, T, D] as int8, and their scales [K, T].


class Head(NamedTuple):
    layer: int
    number: int


def kv_head(head: Head, layers: Sequence[Geometry]) -> Head:
    layer = layers[head.layer]
    return Head(head.layer if layer.owner is None else layer.owner, head.number // (layer.heads // layer.kv_heads))


def kv_heads(heads: Sequence[Head], layers: Sequence[Geometry]) -> list[Head]:
    return sorted({kv_head(head, layers) for head in heads})


def check_heads(stored: Sequence[Sequence[int]], layers: Sequence[Geometry]) -> list[Head]:
    heads = [Head(*head) for head in stored]
    valid = {Head(layer, index) for layer, geometry in enumerate(layers) for index in range(geometry.all_heads)}
    if not heads or not valid.issuperset(heads):
        raise ValueError("it names heads that this model does not have")
    return [Head(*map(int, head)) for head in heads]


def quantise(keys: Tensor) -> Part:
    scales = (keys.abs().amax(-1) / 126).clamp_min(1e-4).half()
    return (keys / scales[..., None]).round().to(torch.int8), scales


def _end_to_end(parts: Sequence[Part]) -> Part:
    keys, scales = zip(*parts, strict=True)
    with torch.autocast(keys[0].device.type, enabled=False):  # It refuses to join halves of another kind than its own.
        return torch.cat(keys, 1), torch.cat(scales, 1)


@dataclass(frozen=True)
class HeadKeys:
    """Head i reads row `rows[i]` of each part. A part is `quantise`'s result for whole blocks; scale 0 is padding."""

    heads: Sequence[Head] = ()
    rows: Sequence[int] = ()
    parts: tuple[Part, ...] = ()

    @classmethod
    def empty(cls, heads: Sequence[Head], layers: Sequence[Geometry]) -> HeadKeys:
        stored = kv_heads(heads, layers)
        return cls(heads, [stored.index(kv_head(head, layers)) for head in heads])

    @property
    def num_blocks(self) -> int:
        return sum(keys.shape[1] for keys, _ in self.parts) // BLOCK_SIZE

    @property
    def nbytes(self) -> int:
        return sum(keys.nbytes + scales.nbytes for keys, scales in self.parts)

    def with_parts(self, *added: Part) -> HeadKeys:
        """Small parts are joined, since each costs a search some calls."""
        parts = list(self.parts)
        for keys, scales in added:
            if parts and parts[-1][0].shape[1] + keys.shape[1] <= _KEYS_AT_ONCE:
                keys, scales = _end_to_end([parts.pop(), (keys, scales)])
            parts.append((keys, scales))
        return replace(self, parts=tuple(parts))

    def blocks(self, start: int, stop: int) -> HeadKeys:
        parts = []
        first = start * BLOCK_SIZE
        last = stop * BLOCK_SIZE
        for keys, scales in self.parts:
            if first < keys.shape[1] and last > 0:
                parts.append((keys[:, max(first, 0) : last], scales[:, max(first, 0) : last]))
            first = first - keys.shape[1]
            last = last - keys.shape[1]
        return replace(self, parts=tuple(parts))

    def export(self) -> dict[str, Tensor]:
        if not self.parts:
            return {}
        keys, scales = _end_to_end(self.parts)
        return {"keys": keys, "scales": scales}

    def restored(self, keys: Tensor, scales: Tensor, tokens: int, layers: Sequence[Geometry]) -> HeadKeys:
        expected = (max(self.rows) + 1, tokens, layers[self.heads[0].layer].head_dim)
        if (keys.shape, keys.dtype, scales.shape) != (expected, torch.int8, expected[:2]):
            raise ValueError("its index does not fit its text")
        return self.with_parts((keys, scales))

    def _masses(self, queries: Tensor) -> Tensor:
        """For queries [heads, L, D], the logarithm of the attention that each block would draw: [heads, L, N]."""
        masses = []
        for part in self.parts:
            for keys, scales in zip(*(x.split(_KEYS_AT_ONCE, 1) for x in part), strict=True):
                own_keys = keys[list(self.rows)].float()
                own_scales = scales[list(self.rows), None].float()
                z = (queries @ own_keys.mT).mul_(own_scales).masked_fill_(own_scales == 0, -torch.inf)
                masses.append(z.unflatten(-1, (-1, BLOCK_SIZE)).logsumexp(-1))
        return torch.cat(masses, -1)

    @torch.autocast("cpu", enabled=False)
    def shares(self, queries: Tensor, hidden: Tensor | None = None) -> Tensor:
        """For queries [heads, L, D], the largest share of one's attention that a block would get: [heads, N]."""
        shares = []
        for some in queries.split(_QUERIES_AT_ONCE, 1):
            masses = self._masses(some.float())
            if hidden is not None:
                masses[..., hidden] = -torch.inf
            shares.append(masses.softmax(-1).nan_to_num_().amax(1))
        return torch.stack(shares).amax(0)
