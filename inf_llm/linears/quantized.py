"""Holds a model's matrices in 8 or 4 bits."""

from __future__ import annotations

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_any_only, tree_map_only

from ..kernels import quantized, quantized_c
from ..kernels.quantized import Packed, pack, rows_of

logger = logging.getLogger("inf_llm")
Model = TypeVar("Model", bound=nn.Module)
BITS = {"int8": 8, "int4": 4}
_UNCHANGING = "a quantized weight cannot be changed; change the model before it is quantized"


class _Unchanging(Tensor):
    """It stands for its `floats`, which are a copy. A write to it or to a view of it would be lost, and raises."""

    def floats(self) -> Tensor:
        raise NotImplementedError

    def with_same_values(self) -> _Unchanging:
        return _View(self.floats())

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
            return args[0].with_same_values()
        formals = func._schema.arguments
        given = dict(zip((formal.name for formal in formals), args, strict=False)) | (kwargs or {})
        written = [given.get(formal.name) for formal in formals if formal.alias_info and formal.alias_info.is_write]
        if tree_any_only(_Unchanging, lambda _: True, written):
            raise ValueError(_UNCHANGING)
        args, kwargs = tree_map_only(_Unchanging, lambda weight: weight.floats(), (args, kwargs or {}))
        result = func(*args, **kwargs)
        return tree_map_only(Tensor, _View, result) if func.is_view else result


class _View(_Unchanging):
    _floats: Tensor

    @staticmethod
    def __new__(cls, floats: Tensor) -> _View:
        view: _View = Tensor._make_wrapper_subclass(cls, floats.shape, dtype=floats.dtype, device=floats.device)
        view._floats = floats.contiguous()
        return view

    def floats(self) -> Tensor:
        return self._floats


class QuantizedWeight(_Unchanging):
    """It has a float matrix's shape and dtype, so no model needs to know.

    Linear layers and embeddings use its integers. Anything else gets a copy in floats. Its `sample` is of the matrix
    that it was made from.
    """

    packed: Packed
    sample: Tensor

    @staticmethod
    def __new__(cls, packed: Packed, dtype: torch.dtype, sample: Tensor) -> QuantizedWeight:
        shape = packed.outputs, packed.inputs
        weight: QuantizedWeight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=packed.integers.device)
        weight.packed = packed
        weight.sample = sample
        return weight

    def __deepcopy__(self, memo: object) -> QuantizedWeight:
        return self

    def data_ptr(self) -> int:
        return self.packed.integers.data_ptr()

    def floats(self) -> Tensor:
        return rows_of(self.packed, torch.arange(len(self), device=self.device)).to(self.dtype)

    def with_same_values(self) -> QuantizedWeight:
        return QuantizedWeight(self.packed, self.dtype, self.sample)


def sample_of(weight: Tensor) -> Tensor:
    """One number from each row, on the host. Training changes some of them, whichever rows it touches."""
    matrix = weight.detach().reshape(-1, weight.shape[-1] if weight.ndim > 1 else 1)
    rows = torch.arange(len(matrix), device=weight.device)
    return matrix[rows, rows % matrix.shape[1]].cpu()


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not isinstance(weight, QuantizedWeight) or (input.requires_grad and torch.is_grad_enabled()):
        return functional.linear(input, weight, bias)
    if not input.numel():  # As the vocabulary's matrix gets from a chunk whose logits are not wanted.
        return input.new_empty(*input.shape[:-1], len(weight))
    tokens = input.reshape(-1, input.shape[-1])
    out = _product_on(input.device)(tokens, weight.packed).to(input.dtype).view(*input.shape[:-1], -1)
    return out if bias is None else out + bias


def _embedding(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(weight, QuantizedWeight):
        return functional.embedding(input, weight, *args, **kwargs)
    ids = input.flatten()
    ids.new_empty(1).expand(len(weight)).index_select(0, ids)  # It raises for an id out of range, as an embedding does.
    return rows_of(weight.packed, ids).to(weight.dtype).view(*input.shape, -1)


def _set_data(weight: Tensor, data: Tensor) -> None:
    """A module sets it in `to`, even where nothing changes."""
    if not isinstance(weight, _Unchanging):
        weight.data = data.floats() if isinstance(data, _Unchanging) else data
    elif data is not weight:
        raise ValueError(_UNCHANGING)


_OWN_WAYS: dict[object, Callable[..., object]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.tolist: lambda weight: weight.floats().tolist(),
    Tensor.numpy: lambda weight, **options: weight.floats().clone().numpy(**options),
}


@functools.cache
def _product_on(device: torch.device) -> Callable[[Tensor, Packed], Tensor]:
    if device.type != "cuda":
        return quantized_c.product if device.type == "cpu" else quantized.product
    try:
        from ..kernels import quantized_triton

        ones = torch.ones(1, 1, dtype=torch.float16, device=device)
        quantized_triton.product(ones, pack(ones, 8))
    except Exception as error:  # A missing package, a missing compiler and an old driver each raise their own.
        logger.warning("quantized weights run on PyTorch's kernels, which is slow, since Triton's cannot: %s", error)
        return quantized.product
    return quantized_triton.product


def quantize_weights(
    model: Model, kind: str, dtype: torch.dtype, device: torch.device, let_go: Callable[[Tensor], None] = lambda _: None
) -> Model:
    """In place, a matrix at a time; `let_go` is told of each that has been replaced. Other weights stay as they are."""
    for weight, holders in _matrices(model):
        packed = pack(weight.detach().to(device), _bits(model, holders, kind))
        replacement = QuantizedWeight(packed, dtype, sample_of(weight))
        for holder in holders:
            holder._parameters["weight"] = replacement  # type: ignore[assignment]
        let_go(weight)
    return model


def bits_of_matrices(model: nn.Module, kind: str) -> list[tuple[Tensor, int]]:
    """What `quantize_weights` would make of each."""
    return [(weight, _bits(model, holders, kind)) for weight, holders in _matrices(model)]


def _bits(model: nn.Module, holders: Sequence[nn.Module], kind: str) -> int:
    """A vocabulary's matrices lose much in 4 bits, and are a small part of a large model."""
    return 8 if any(_is_vocabulary(model, holder) for holder in holders) else BITS[kind]


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(weight, QuantizedWeight) for weight in model.parameters())


def _matrices(model: nn.Module) -> list[tuple[Tensor, list[nn.Module]]]:
    """Each with the modules that share it.

    What expands latent attention is used as a matrix, and not as a layer. An adapter is too small to be worth it.
    """
    holders: defaultdict[Tensor, list[nn.Module]] = defaultdict(list)
    for name, module in model.named_modules():
        is_plain = type(module) is nn.Linear or isinstance(module, nn.Embedding)
        stays = name.endswith("kv_b_proj") or ".lora_" in name
        if is_plain and not isinstance(module.weight, QuantizedWeight) and not stays:
            holders[module.get_parameter("weight")].append(module)
    return list(holders.items())


def _is_vocabulary(model: Any, module: nn.Module) -> bool:
    head = model.get_output_embeddings()
    return isinstance(module, nn.Embedding) or module in (head.modules() if head else ())
