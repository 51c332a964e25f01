"""Rotary positions, in one channel layout for every model family."""

from __future__ import annotations

import torch
from torch import Tensor

from .pages import to_device

Angles = tuple[Tensor, Tensor]  # Cosines and signed sines.


def turn(x: Tensor, angles: Angles) -> Tensor:
    out = x * angles[0]
    half = x.shape[-1] // 2
    sin = angles[1]
    out[..., :half].addcmul_(x[..., half:], sin[..., :half])
    out[..., half:].addcmul_(x[..., :half], sin[..., half:])
    return out


class Rope:
    """Turns channel i with channel i + D/2 by `frequencies[i]` radians a position.

    `order` moves a model's channels into that layout; applied to queries and keys alike, it leaves their products
    unchanged. Channels that the model does not rotate have frequency 0. `gain` is the factor that scaled rope types
    put on rotated channels, once for the query and once for the key.
    """

    def __init__(self, frequencies: Tensor, order: Tensor | None = None, gain: float = 1.0) -> None:
        self.frequencies = frequencies
        self._order = order
        self._gain = None if gain == 1 else torch.ones_like(frequencies).masked_fill(frequencies != 0, gain).repeat(2)
        self._tables: dict[tuple[torch.device, torch.dtype], list[Angles]] = {}
        self._on_device: dict[torch.device, tuple[Tensor | None, Tensor | None]] = {}

    def arrange(self, x: Tensor) -> Tensor:
        """A model's un-rotated queries or keys [..., D], in this layout and with the gain applied."""
        gain = self._constants(x.device)[1]
        return self.reorder(x) if gain is None else (self.reorder(x) * gain).to(x.dtype)

    def reorder(self, x: Tensor) -> Tensor:
        order = self._constants(x.device)[0]
        return x if order is None else x.index_select(-1, order)

    def restore_order(self, x: Tensor) -> Tensor:
        order = self._constants(x.device)[0]
        return x if order is None else torch.empty_like(x).index_copy_(-1, order, x)

    def tables(self, positions: int, like: Tensor) -> Angles:
        """[at least `positions`, D]. Smaller tables stay alive, since a recorded CUDA graph may point to them."""
        made = self._tables.setdefault((like.device, like.dtype), [])
        if not made or made[-1][0].shape[0] < positions:
            with torch.inference_mode(False):
                # fp32 angles, rounding included, are what the model was trained with.
                angles = torch.arange(2 * positions + 64, device="cpu")[:, None] * self.frequencies
                cos, sin = (x.to(like.dtype) for x in (angles.cos(), angles.sin()))
                cos, sin = (to_device(torch.cat(halves, -1), like.device) for halves in ([cos, cos], [-sin, sin]))
            made.append((cos, sin))
        return made[-1]

    def angles(self, positions: int | slice | Tensor, limit: int, like: Tensor) -> Angles:
        """For `positions`, which are below `limit`."""
        cos, sin = self.tables(limit, like)
        return cos[positions], sin[positions]

    def rotate(self, x: Tensor, start: int) -> Tensor:
        """Place the tokens of x [..., L, D] at positions start, start + 1, ..."""
        stop = start + x.shape[-2]
        return turn(x, self.angles(slice(start, stop), stop, x))

    def rotate_to(self, x: Tensor, position: int) -> Tensor:
        """Place all of x at one position."""
        return turn(x, self.angles(position, position + 1, x))

    def _constants(self, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
        if device not in self._on_device:
            with torch.inference_mode(False):
                order, gain = (None if x is None else to_device(x.clone(), device) for x in (self._order, self._gain))
            self._on_device[device] = order, gain
        return self._on_device[device]
