"""Puts the quicker routines in the place of a model's linear layers."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from ..system.override import Override, has_own_forward
from .floats import FEW_TOKENS, has_quicker_route, rerouted, rerouting


class FasterLinears:
    """A model's large linear layers of floats, on a CPU. `onednn` is the setting of that name."""

    def __init__(self, model: nn.Module, onednn: bool | None) -> None:
        layers = (module for module in model.modules() if type(module) is nn.Linear)
        self._layers = [layer for layer in layers if has_quicker_route(layer.weight, onednn)]
        self._onednn = onednn

    def install(self) -> list[Override]:
        layers = [layer for layer in self._layers if not has_own_forward(layer)]
        return [Override(layer, "forward", partial(_forward, layer, self._onednn)) for layer in layers]

    def for_a_pass(self, rows: int, width: int, may_differ: bool) -> AbstractContextManager[None]:
        """fp32 layers round otherwise on the quicker route, and move the logits by about 1e-4.

        So they take it only if the result `may_differ` from the stock model's, or for a few rows' decoding step, which
        stays well within that.
        """
        is_small_step = width == 1 and rows <= FEW_TOKENS
        return rerouting(bool(self._layers) and (may_differ or is_small_step))


def _forward(layer: nn.Linear, onednn: bool | None, stock: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    out = rerouted(input, layer.weight, layer.bias, onednn) if _is_a_plain_product(layer, input) else None
    return stock(input) if out is None else out


def _is_a_plain_product(layer: nn.Linear, input: Tensor) -> bool:
    """Whether the layer's own route would run PyTorch's product, and no code that anyone has put in its way."""
    code = getattr(type(layer).forward, "__code__", None)
    is_stock = code is not None and code.co_filename == nn.modules.linear.__file__
    is_watched = has_torch_function((input,)) or torch._C._len_torch_dispatch_stack() > 0
    return is_stock and nn.functional.linear is torch._C._nn.linear and not is_watched
