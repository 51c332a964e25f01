"""What a lookup reads in place of the stored keys: each block's moments, and keys of a few bits."""

from __future__ import annotations

import torch
from torch import Tensor

from .pages import Allocator, Planes, gather


class Moments(Planes):
    """The mean and the variance of each page's keys, by channel: bfloat16 [G, slots, D]."""

    def __init__(self, page_shape: tuple[int, int, int], allocate: Allocator) -> None:
        heads, self.page_size, head_dim = page_shape
        super().__init__([allocate((heads, 0, head_dim), torch.bfloat16) for _ in range(2)], allocate)

    def write(self, slots: Tensor, keys: Tensor) -> None:
        """For whole pages of keys, [G, P * S, D]."""
        keys = keys.detach().float().unflatten(1, (-1, self.page_size))
        mean = keys.mean(2)
        variance = (keys - mean[:, :, None]).square().mean(2)
        for plane, content in zip(self.planes, (mean, variance), strict=True):
            plane[:, slots] = content.bfloat16()


class CompactKeys(Planes):
    """Per page and channel, a key is `low + code * step`.

    Planes: codes [G, slots, S, D * bits / 8], low and step [G, slots, 1, D]. With W bytes a key, byte i packs
    channels i, i + W, i + 2W, ... from its low bits up.
    """

    def __init__(self, page_shape: tuple[int, int, int], bits: int, allocate: Allocator) -> None:
        heads, self.page_size, head_dim = page_shape
        if head_dim * bits % 8:
            raise ValueError(f"index_bits={bits} cannot pack heads of size {head_dim}; set index_bits=0")
        codes = allocate((heads, 0, self.page_size, head_dim * bits // 8), torch.uint8)
        super().__init__([codes, *(allocate((heads, 0, 1, head_dim), torch.float16) for _ in range(2))], allocate)
        self.bits = bits

    def write(self, slots: Tensor, keys: Tensor) -> None:
        """Index whole pages of keys, [G, P * S, D]."""
        keys = keys.detach().float().unflatten(1, (-1, self.page_size))
        low = keys.amin(2, keepdim=True)
        high = keys.amax(2, keepdim=True)
        step = ((high - low) / (2**self.bits - 1)).clamp_min(1e-6)
        codes = ((keys - low) / step).round().to(torch.uint8).unflatten(-1, (8 // self.bits, -1))
        packed = (codes << self._shifts()).sum(-2, dtype=torch.uint8)
        for plane, content in zip(self.planes, (packed, low.half(), step.half()), strict=True):
            plane[:, slots] = content

    @property
    def key_planes(self) -> list[Tensor]:
        return self.planes

    def keys(self, address: Tensor, dtype: torch.dtype) -> Tensor:
        """As those of `Pages`, approximately."""
        packed, low, step = (gather(plane, address).unflatten(-2, (address.shape[-1], -1)) for plane in self.planes)
        codes = (packed[..., None, :] >> self._shifts() & 2**self.bits - 1).flatten(-2)
        return torch.addcmul(low.to(dtype), codes.to(dtype), step.to(dtype)).flatten(-3, -2)

    def _shifts(self) -> Tensor:
        return torch.arange(0, 8, self.bits, dtype=torch.uint8, device=self.planes[0].device)[:, None]
