"""Causal attention over whole tensors, on PyTorch's fused kernels."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from .ranks import ALONE, Ranks
from .rope import Rope

_CPU_QUERY_TILE = 256  # Given a mask, the CPU kernel computes hidden keys too; a tile leaves most of them out.
_GPU_QUERY_TILE = 1024  # Bounds the logits, should no fused kernel serve.
_WIDEST_FLASH_HEAD = 256


@dataclass(frozen=True)
class Geometry:
    """How one layer of a model attends. With a `window`, a query sees only keys nearer than that.

    If it `is_latent`, its keys are also its values. With an `owner`, it reads that layer's pages and stores none.
    Each of its `ranks` holds this many heads of its own.
    """

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    scale: float
    softcap: float | None = None
    window: int | None = None
    is_latent: bool = False
    owner: int | None = None
    ranks: Ranks = ALONE

    @property
    def all_heads(self) -> int:
        return self.heads * self.ranks.count


def attend(q: Tensor, k: Tensor, v: Tensor, geometry: Geometry, bias: Tensor | None = None) -> Tensor:
    """Rotated q [B, H, L, D] against k, v [B, G, T, D]. With no `bias` of 0 and -inf, the queries come last."""
    num_queries, num_keys = q.shape[2], k.shape[2]
    is_windowed = num_keys > (geometry.window or num_keys)
    is_square = 1 < num_queries == num_keys and bias is None and not is_windowed and geometry.softcap is None
    # On CUDA only the flash kernel shares KV heads. Any other call that asks for that gets explicit fp32 logits.
    misses_flash = q.is_cuda and (is_windowed or bias is not None or not _suits_flash(q))
    tile = _CPU_QUERY_TILE if q.is_cpu else _GPU_QUERY_TILE
    if num_queries > tile and (misses_flash or (q.is_cpu and not is_square)):
        tiles = q.split(tile, 2)
        stops = (min(num_keys - num_queries + (i + 1) * tile, num_keys) for i in range(len(tiles)))
        return torch.cat([attend(x, k[:, :, :n], v[:, :, :n], geometry) for x, n in zip(tiles, stops, strict=True)], 2)
    if geometry.softcap is not None:  # No fused kernel caps logits.
        if bias is None:
            bias = torch.where(causal(num_queries, num_keys, q.device, geometry.window), 0, -torch.inf)
        return mix((logits(q, k, geometry) + bias).softmax(-1), v)
    mask = causal(num_queries, num_keys, q.device, geometry.window) if bias is None and is_windowed else bias
    if num_queries == 1:  # As queries of their KV head, a group's heads read its keys once.
        grouped = q.reshape(*k.shape[:2], -1, q.shape[3])
        return scaled_dot_product_attention(grouped, k, v, mask, scale=geometry.scale).reshape(q.shape)
    if mask is None and not is_square:
        # On CUDA the symbolic mask reaches the flash kernel, which takes no other.
        mask = causal_lower_right(num_queries, num_keys) if q.is_cuda else causal(num_queries, num_keys, q.device)
    if misses_flash:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return scaled_dot_product_attention(
        q, k, v, mask, is_causal=is_square, scale=geometry.scale, enable_gqa=not misses_flash
    )


def _suits_flash(q: Tensor) -> bool:
    return q.dtype in (torch.float16, torch.bfloat16) and q.shape[-1] <= _WIDEST_FLASH_HEAD


def causal(num_queries: int, num_keys: int, device: torch.device, window: int | None = None) -> Tensor:
    """[L, T]: the keys that each of the last L tokens sees."""
    past = num_keys - num_queries
    visible = torch.ones(num_queries, num_keys, dtype=torch.bool, device=device).tril_(past)
    return visible if window is None else visible.triu_(past - window + 1)


def logits(q: Tensor, k: Tensor, geometry: Geometry) -> Tensor:
    """q [..., H, L, D] against k [..., G, T, D] -> fp32 [..., H, L, T]."""
    grouped = (q.float() * geometry.scale).reshape(*k.shape[:-2], -1, q.shape[-1])
    with torch.autocast(q.device.type, enabled=False):
        return cap((grouped @ k.float().mT).view(*q.shape[:-1], k.shape[-2]), geometry.softcap)


def cap(z: Tensor, softcap: float | None) -> Tensor:
    return z if softcap is None else torch.tanh(z / softcap) * softcap


def mix(weights: Tensor, v: Tensor) -> Tensor:
    """weights [..., H, L, T] over v [..., G, T, D] -> [..., H, L, D]."""
    grouped = weights.to(v.dtype).reshape(*v.shape[:-2], -1, v.shape[-2])
    return (grouped @ v).view(*weights.shape[:-1], -1)
