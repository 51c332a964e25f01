"""Holds a model's matrices in 8 or 4 bits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from ..kernels import quantized, quantized_c
from ..kernels.quantized import Packed, pack, rows_of

Model = TypeVar("Model", bound=nn.Module)
BITS = {"int8": 8, "int4": 4}


class QuantizedWeight(Tensor):
    """It has a float matrix's shape and dtype, so no model needs to know. It never changes.

    Linear layers and embeddings use its integers. Anything else gets a copy in floats.
    """

    packed: Packed

    @staticmethod
    def __new__(cls, packed: Packed, dtype: torch.dtype) -> QuantizedWeight:
        shape = packed.outputs, packed.inputs
        weight: QuantizedWeight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=packed.integers.device)
        weight.packed = packed
        return weight

    def __deepcopy__(self, memo: object) -> QuantizedWeight:
        return self

    def data_ptr(self) -> int:
        return self.packed.integers.data_ptr()

    def floats(self) -> Tensor:
        return rows_of(self.packed, torch.arange(len(self), device=self.device)).to(self.dtype)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return _OWN_WAYS.get(func, func)(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.aten.detach.default:
            return cls(args[0].packed, args[0].dtype)
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise ValueError("a quantized weight cannot be changed; change the model before it is quantized")
        args, kwargs = tree_map_only(cls, cls.floats, (args, kwargs or {}))
        return func(*args, **kwargs)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (
        not isinstance(weight, QuantizedWeight)
        or not input.numel()
        or (input.requires_grad and torch.is_grad_enabled())
    ):
        return functional.linear(input, weight, bias)
    tokens = input.reshape(-1, input.shape[-1])
    out = _product_on(input.device)(tokens, weight.packed).to(input.dtype).view(*input.shape[:-1], -1)
    return out if bias is None else out + bias


def _embedding(input: Tensor, weight: QuantizedWeight, *args: object, **kwargs: object) -> Tensor:
    return rows_of(weight.packed, input.flatten()).to(weight.dtype).view(*input.shape, -1)


_OWN_WAYS: dict[object, Callable[..., Tensor]] = {functional.linear: _linear, functional.embedding: _embedding}


def _product_on(device: torch.device) -> Callable[[Tensor, Packed], Tensor]:
    if device.type == "cuda":
        from ..kernels import quantized_triton

        return quantized_triton.product
    return quantized_c.product if device.type == "cpu" else quantized.product


def quantize_weights(
    model: Model, kind: str, dtype: torch.dtype, device: torch.device, let_go: Callable[[Tensor], None] = lambda _: None
) -> Model:
    """In place, a matrix at a time; `let_go` is told of each that has been replaced. Other weights stay as they are."""
    for weight, holders in _matrices(model):
        # A vocabulary's matrices lose much in 4 bits, and are a small part of a large model.
        is_vocabulary = any(_is_vocabulary(model, holder) for holder in holders)
        packed = pack(weight.detach().to(device), 8 if is_vocabulary else BITS[kind])
        replacement = QuantizedWeight(packed, dtype)
        for holder in holders:
            holder._parameters["weight"] = replacement  # type: ignore[assignment]
        let_go(weight)
    return model


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(weight, QuantizedWeight) for weight in model.parameters())


def _matrices(model: nn.Module) -> list[tuple[Tensor, list[nn.Module]]]:
    """Each with the modules that share it. What expands latent attention is used as a matrix, and not as a layer."""
    holders: defaultdict[Tensor, list[nn.Module]] = defaultdict(list)
    for name, module in model.named_modules():
        is_plain = type(module) is nn.Linear or isinstance(module, nn.Embedding)
        if is_plain and not isinstance(module.weight, QuantizedWeight) and not name.endswith("kv_b_proj"):
            holders[module.get_parameter("weight")].append(module)
    return list(holders.items())


def _is_vocabulary(model: Any, module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) or module is model.get_output_embeddings()
