"""A digest of all that decides a model's keys and values, so that no other model is given its pieces."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...linears.quantized import QuantizedWeight
from ...settings.config import PLACEMENT_SETTINGS, AttentionConfig
from ...storage.formats import PIECE

_SWITCH_TYPES = (bool, int, float, str)
# These say where a model came from or what it has been asked, and not what it computes.
_INCIDENTAL = ("name_or_path", "_name_or_path", "transformers_version", "_output_capturing_hooks_installed")
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def identity_of(decoder: PreTrainedModel, config: AttentionConfig) -> bytes:
    """It reads every weight, since a change through `.data`, as in merging an adapter, leaves no other trace."""
    settings = {name: value for name, value in asdict(config).items() if name not in PLACEMENT_SETTINGS}
    architecture = {name: value for name, value in decoder.config.to_dict().items() if name not in _INCIDENTAL}
    digest = hashlib.sha256(json.dumps([PIECE.header, settings, repr(architecture)]).encode())
    for module in decoder.modules():
        digest.update(repr((type(module).__name__, switches_of(module))).encode())
        with align_module_device(module):  # For weights that accelerate has offloaded.
            own = chain(module.parameters(recurse=False), module.buffers(recurse=False))
            for weight in chain.from_iterable(map(plain_tensors, own)):
                digest.update(repr((weight.shape, weight.dtype, weight.device.type)).encode())
                digest.update(_sums(weight).cpu().numpy().data)
    return digest.digest()


def switches_of(module: nn.Module) -> tuple[object, ...]:
    """Its attributes that are plain values, alone or in a list or a dict. An adapter is turned off by such a one."""
    switches = ((name, _as_switch(value)) for name, value in vars(module).items() if name not in _INCIDENTAL)
    return tuple((name, value) for name, value in switches if value not in (None, ()))


def _as_switch(value: object) -> object:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return tuple(each for each in value if isinstance(each, _SWITCH_TYPES))
    return value if isinstance(value, _SWITCH_TYPES) else None


def plain_tensors(weight: Tensor) -> Iterator[Tensor]:
    """Those that a quantized or a sharded weight is made of."""
    if isinstance(weight, QuantizedWeight):
        yield from (weight.packed.integers, weight.packed.factors)
    elif hasattr(weight, "__tensor_flatten__"):
        parts = (getattr(weight, name) for name in weight.__tensor_flatten__()[0])
        yield from chain.from_iterable(plain_tensors(part) for part in parts if isinstance(part, Tensor))
    else:
        yield weight.detach()


def _sums(weight: Tensor) -> Tensor:
    """Of its bits, along each row and each column. Unlike a hash, they are quick to make on any device."""
    kind = _INTEGERS[weight.element_size()]
    bits = torch.atleast_2d(weight.view(kind)).flatten(1)
    return torch.cat([bits.sum(0, dtype=kind), bits.sum(1, dtype=kind)])
