"""Rotary positions, in one channel layout for every model family."""

from __future__ import annotations

import torch
from torch import Tensor


class Rope:
    """Turns channel i with channel i + D/2 by `frequencies[i]` radians a position.

    `order` moves a model's channels into that layout; applied to queries and keys alike, it leaves their products
    unchanged. Channels that the model does not rotate have frequency 0. `gain` is the factor that scaled rope types
    put on rotated channels, once for the query and once for the key.
    """

    def __init__(self, frequencies: Tensor, order: Tensor | None = None, gain: float = 1.0) -> None:
        self.frequencies = frequencies
        self._order = order
        self._gain = None if gain == 1 else torch.where(frequencies != 0, gain, 1.0).repeat(2)
        self._tables: dict[tuple[torch.device, torch.dtype], tuple[Tensor, Tensor]] = {}
        self._on_device: dict[torch.device, tuple[Tensor | None, Tensor | None]] = {}

    def arrange(self, x: Tensor) -> Tensor:
        """A model's un-rotated queries or keys [..., D], in this layout and with the gain applied."""
        gain = self._constants(x.device)[1]
        return self.reorder(x) if gain is None else (self.reorder(x) * gain).to(x.dtype)

    def reorder(self, x: Tensor) -> Tensor:
        order = self._constants(x.device)[0]
        return x if order is None else x.index_select(-1, order)

    def tables(self, positions: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and signed sines, [at least `positions`, D]."""
        tables = self._tables.get((like.device, like.dtype))
        if tables is None or len(tables[0]) < positions:
            with torch.inference_mode(False):
                # fp32 angles, rounding included, are what the model was trained with.
                angles = torch.arange(positions + positions // 4 + 64, device="cpu")[:, None] * self.frequencies
                cos, sin = angles.cos(), angles.sin()
                tables = torch.cat([cos, cos], -1).to(like), torch.cat([-sin, sin], -1).to(like)
            self._tables[like.device, like.dtype] = tables
        return tables

    def rotate(self, x: Tensor, start: int) -> Tensor:
        """Place the tokens of x [..., L, D] at positions start, start + 1, ..."""
        stop = start + x.shape[-2]
        return self.rotate_to(x, slice(start, stop), stop)

    def rotate_to(self, x: Tensor, positions: int | slice | Tensor, limit: int) -> Tensor:
        """Place x at `positions`, which are below `limit` and broadcast against its leading dimensions."""
        cos, sin = self.tables(limit, x)
        return torch.addcmul(x * cos[positions], x.roll(x.shape[-1] // 2, -1), sin[positions])

    def _constants(self, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
        if device not in self._on_device:
            with torch.inference_mode(False):
                order, gain = (None if x is None else x.to(device, copy=True) for x in (self._order, self._gain))
            self._on_device[device] = order, gain
        return self._on_device[device]
