"""Latent attention, turned into attention with one KV head whose keys are also its values.

The model would expand each latent into all heads' keys and values. That is linear, so the queries and the output are
projected instead, and only latents are stored.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

from ...system.override import Override


class LatentAttention(Protocol):
    qk_nope_head_dim: int
    kv_b_proj: nn.Module


def keep_latents(decoder: nn.Module) -> list[Override]:
    return [Override(module, "expand_kv", _joined) for module in decoder.modules() if hasattr(module, "expand_kv")]


def attend_latents(module: LatentAttention, q: Tensor, latents: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
    """q is [B, H, L, D] and `latents` [B, 1, L, rank + rotated]. `attend` gives [B, L, H, rank + rotated]."""
    plain = module.qk_nope_head_dim
    rank = latents.shape[-1] - (q.shape[-1] - plain)
    to_keys, to_values = _expansion(module, rank, latents).unflatten(0, (q.shape[1], -1)).tensor_split([plain], 1)
    out = attend(torch.cat([torch.einsum("bhld,hdr->bhlr", q[..., :plain], to_keys), q[..., plain:]], -1))
    return torch.einsum("blhr,hdr->blhd", out[..., :rank], to_values)


def _joined(expand: object, latents: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
    joined = torch.cat([latents, rotated], -1)
    return joined, joined


def _expansion(module: LatentAttention, rank: int, like: Tensor) -> Tensor:
    """[H * (D + V), rank]. A layer that is adapted, quantised or offloaded shows its matrix only by running."""
    layer = module.kv_b_proj
    if type(layer) is nn.Linear and not layer.weight.is_meta:
        return layer.weight
    matrix: Tensor = layer(torch.eye(rank, dtype=like.dtype, device=like.device))
    return matrix.T
