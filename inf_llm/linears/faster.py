"""Puts the quicker routines in the place of a model's linear layers."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn

from ..system.override import Override
from .fp32 import on_onednn, rerouted, suits_onednn
from .int8 import FEW_TOKENS, int8_linear, is_int8


class FasterLinears:
    """A model's 8-bit linear layers, and its large fp32 ones. `onednn` is the setting of that name."""

    def __init__(self, model: nn.Module, onednn: bool | None) -> None:
        on_cpu = [module for module in model.modules() if type(module) is nn.Linear and module.weight.is_cpu]
        self._layers = [layer for layer in on_cpu if is_int8(layer.weight) or suits_onednn(layer.weight, onednn)]

    def install(self) -> list[Override]:
        return [Override(layer, "forward", partial(_forward, layer)) for layer in self._layers]

    def for_a_pass(self, rows: int, width: int, may_differ: bool) -> AbstractContextManager[None]:
        """fp32 layers round otherwise on the quicker route, and move the logits by about 1e-4.

        So they take it only if the result `may_differ` from the stock model's, or for a few rows' decoding step, which
        stays well within that.
        """
        is_small_step = width == 1 and rows <= FEW_TOKENS
        return on_onednn(bool(self._layers) and (may_differ or is_small_step))


def _forward(layer: nn.Linear, stock: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    weight = layer.weight
    if not input.numel():
        return stock(input)
    if type(weight) is nn.Parameter:
        out = rerouted(input, weight, layer.bias)
        return stock(input) if out is None else out
    if is_int8(weight) and not torch.is_grad_enabled():
        return int8_linear(input, weight, layer.bias)
    return stock(input)
