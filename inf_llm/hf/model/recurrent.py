"""Lets recurrent layers run as they are, on a cache that holds one pass's states."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, LinearAttentionAndFullAttentionLayer, LinearAttentionLayer

_KINDS = ("conv", "recurrent")


class _NoKeys(DynamicLayer):
    def update(self, key_states: Tensor, value_states: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        return key_states, value_states


class _StatesOnly(LinearAttentionAndFullAttentionLayer):
    update = _NoKeys.update


def possible_states(config: PreTrainedConfig) -> list[str]:
    """A name for each state that the model's cache has room for, of one kind."""
    layers = enumerate(DynamicCache(config=config).layers)
    recurrent = ((index, layer) for index, layer in layers if isinstance(layer, LinearAttentionLayer))
    return [f"{index}.conv.{number}" for index, layer in recurrent for number in range(layer.number_of_states)]


def layer_of(name: str) -> int:
    return int(name.partition(".")[0])


def cache_holding(states: Mapping[str, Tensor], names: Iterable[str], num_layers: int) -> DynamicCache:
    """`names` has all the model's states, as LAYER.KIND.NUMBER. The layers change the given ones in place."""
    cache = DynamicCache()
    counts = Counter(layer_of(name) for name in names if ".conv." in name)
    cache.layers[:] = [_StatesOnly(counts[i]) if i in counts else _NoKeys() for i in range(num_layers)]
    for name, x in states.items():
        layer = cache.layers[layer_of(name)]
        kind = name.split(".")[1]
        number = int(name.split(".")[2])
        getattr(layer, f"{kind}_states")[number] = x
        getattr(layer, f"is_{kind}_states_initialized")[number] = layer.has_previous_state[number] = True
        if kind == "conv":
            layer.conv_kernel_size[number] = x.shape[-1]
    return cache


def states_in(cache: DynamicCache) -> dict[str, Tensor]:
    return {
        f"{index}.{kind}.{number}": x
        for index, layer in enumerate(cache.layers)
        for kind in _KINDS
        for number, x in getattr(layer, f"{kind}_states", {}).items()
        if x is not None
    }
