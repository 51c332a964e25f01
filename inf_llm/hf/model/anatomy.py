"""Learns how a model attends by watching it run, and refuses what we would get wrong."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin

from ...kernels.attention import Geometry
from ...kernels.ranks import ALONE, Ranks
from ...settings.config import AttentionConfig, Settings
from ...settings.fitting import fit
from ...system.override import Keywords
from .hooks import NAME, UnsupportedModelError, cache_keyword, no_rotation, our_attention, rotary_of, whole_queries
from .parallel import ranks_of
from .recurrent import cache_holding, possible_states, states_in
from .rope_probe import PROBE_POSITION, Frequencies, relative_error, rope_parameters

_LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention", "conv", "hybrid", "mlp", "moe"}
_CACHE_LAYERS = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "DummyLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
}


@dataclass(frozen=True)
class Anatomy:
    """`layers` are those that attend, at these `indices`. Recurrent ones keep `states` of these shapes.

    A model that `scales_queries` does so by their position. `stock_layers` have the model's own rope.
    """

    layers: Sequence[Geometry]
    stock_layers: Sequence[Geometry]
    indices: Sequence[int]
    states: Mapping[str, torch.Size]
    scales_queries: bool
    ranks: Ranks


def fit_settings(model_config: PreTrainedConfig, settings: Settings) -> AttentionConfig:
    """Complete checked settings for a model. Needs no weights."""
    config = model_config.get_text_config(decoder=True)
    if settings.get("type") == "origin" and (limit := frequency_switch(config)):
        raise ValueError(f"type=origin does not support rope whose frequencies change past {limit} tokens")
    kinds = {parameters.get("rope_type", "default") for parameters in rope_parameters(config)}
    if settings.get("yarn") and (kinds != {"default"} or settings["yarn"] < 1):
        raise ValueError("yarn must be at least 1, and is for a model whose own rope is not scaled")
    return fit(settings, trained_window(config))


def trained_window(model_config: PreTrainedConfig) -> int:
    """How many consecutive positions the model can use with one set of frequencies."""
    config = model_config.get_text_config(decoder=True)
    windows = _sliding_windows(config).values()
    limits = [getattr(config, "max_position_embeddings", None), frequency_switch(config)]
    if windows and all(windows):
        limits += windows
    return min((limit for limit in limits if limit), default=2048)


def check_architecture(model: nn.Module, decoder: PreTrainedModel) -> None:
    config = decoder.config
    if getattr(config, "is_encoder_decoder", False) or getattr(config, "add_cross_attention", False):
        raise UnsupportedModelError(model, "it is not a decoder-only model")
    if foreign := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise UnsupportedModelError(model, f"it has {', '.join(sorted(foreign))} layers")
    if foreign := {type(layer).__name__ for layer in DynamicCache(config=config).layers} - _CACHE_LAYERS:
        raise UnsupportedModelError(model, f"its cache needs {', '.join(sorted(foreign))}")
    if ranks_of(model).count > 1 and any(hasattr(module, "expand_kv") for module in decoder.modules()):
        raise UnsupportedModelError(model, "tensor parallelism cannot split latent attention; use device_map")
    if rotary_of(decoder) is None and not possible_states(config):
        raise UnsupportedModelError(model, "it has neither a shared rotary position embedding nor recurrent layers")


def dissect(model: nn.Module, decoder: PreTrainedModel, config: AttentionConfig, stock_attention: str) -> Anatomy:
    """From three forward passes of one token."""
    names = possible_states(decoder.config)
    rotary = rotary_of(decoder)
    cache = cache_holding({}, names, len(decoder.layers)) if names else None
    rotated = _record(decoder, PROBE_POSITION, rotate=True, cache=cache)
    plain = _record(decoder, PROBE_POSITION, rotate=False)
    distant = _record(decoder, 2**20 + PROBE_POSITION, rotate=False)
    stock = Frequencies(rotary)
    scaling = (config.base, config.distance_scale, config.yarn)
    wanted = stock if scaling == (None, 1, None) else Frequencies(rotary, *scaling)
    windows = _sliding_windows(decoder.config)
    indices = [call.layer for call in plain]
    if not plain or indices != sorted({*indices}) or not windows.keys() <= {*indices}:
        raise UnsupportedModelError(model, "its layers do not make one attention call each")
    # Where every layer slides, the slide is the trained window, and our attention takes its place.
    keep_windows = not all(windows.values()) or config.type == "origin"
    layer_types = dict(enumerate(getattr(decoder.config, "layer_types", None) or ()))
    ranks = ranks_of(model)
    layers, stock_layers = [], []
    for call, turned, far in zip(plain, rotated, distant, strict=True):
        _, heads, _, head_dim = call.q.shape
        layer_type = layer_types.get(call.layer)
        lenders = (i for i, other in enumerate(plain) if other.layer in windows and torch.equal(other.k, call.k))
        owner = None if call.layer in windows else next(lenders, None)
        if owner is None and call.layer not in windows:
            raise UnsupportedModelError(model, f"layer {call.layer} neither stores keys nor shares another layer's")
        window = windows[call.layer if owner is None else indices[owner]]
        if reason := _obstacle(call, far, window):
            raise UnsupportedModelError(model, reason)
        layout = stock.find_layout(layer_type, call.vectors, turned.vectors)
        if layout is None:
            raise UnsupportedModelError(model, f"layer {call.layer} rotates its keys in an unknown way")
        geometry = Geometry(
            heads=heads,
            kv_heads=call.k.shape[1],
            head_dim=head_dim,
            rope=wanted.rope(layer_type, head_dim, layout),
            scale=call.options.get("scaling") or head_dim**-0.5,
            # Stock sdpa ignores the cap, and we give what the model gave before it was patched.
            softcap=None if stock_attention == "sdpa" else call.options.get("softcap"),
            window=window if keep_windows else None,
            is_latent=call.is_latent,
            owner=owner,
            ranks=_holders(model, call, ranks),
        )
        layers.append(geometry)
        stock_layers.append(
            geometry if wanted is stock else replace(geometry, rope=stock.rope(layer_type, head_dim, layout))
        )
    held = states_in(cache) if names else {}
    if not all(map(ranks.agree, held.values())):
        raise UnsupportedModelError(model, "tensor parallelism splits its recurrent states")
    states = {name: x.shape for name, x in held.items()}
    scales_queries = any(relative_error(far.q, call.q) > 1e-3 for call, far in zip(plain, distant, strict=True))
    return Anatomy(layers, stock_layers, indices, states, scales_queries, ranks)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Switch off dropout and gradients for a while."""
    training = [part for part in module.modules() if part.training]
    for part in training:
        part.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for part in training:
            part.training = True


def input_device(decoder: PreTrainedModel) -> torch.device:
    """Where ids go. Weights that accelerate has offloaded take them from anywhere."""
    device: torch.device = decoder.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device


@dataclass
class _Call:
    layer: int
    q: Tensor
    k: Tensor
    value_dim: int
    options: Keywords
    is_latent: bool

    @property
    def vectors(self) -> Tensor:
        return torch.cat([self.q, self.k], 1)


@dataclass
class _Recorder:
    calls: list[_Call] = field(default_factory=list)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: Keywords) -> Tensor:
        self.calls.append(_Call(layer, q.float().cpu(), k.float().cpu(), v.shape[-1], options, k is v))
        return v.new_zeros(1, 1, q.shape[1], v.shape[-1])


def _record(decoder: PreTrainedModel, position: int, rotate: bool, cache: DynamicCache | None = None) -> list[_Call]:
    recorder = _Recorder()
    device = input_device(decoder)
    rotary = rotary_of(decoder)
    handles = []
    if rotary and not rotate:
        handles = [
            rotary.register_forward_hook(no_rotation),
            rotary.register_forward_pre_hook(_at_zero, with_kwargs=True),
        ]
    try:
        with our_attention(decoder), evaluating(decoder):
            ids = probe_ids(decoder, 1)
            positions = torch.tensor([[position]], device=device)
            ours = {NAME: recorder, cache_keyword(decoder): cache, **whole_queries(decoder)}
            decoder.forward(input_ids=ids, position_ids=positions, use_cache=False, **ours)
    finally:
        for handle in handles:
            handle.remove()
    return recorder.calls


def vocabulary_size(model: PreTrainedModel) -> int:
    """An adapter may have wrapped the embeddings."""
    modules = model.get_input_embeddings().modules()
    sizes: list[int] = [module.num_embeddings for module in modules if hasattr(module, "num_embeddings")]
    return sizes[0]


def probe_ids(decoder: PreTrainedModel, count: int) -> Tensor:
    """[1, count] ordinary ids. The padding token's embedding may be all zeros."""
    size = decoder.config.vocab_size
    ids = [(size // 3 + 7 * i) % size for i in range(count + 1)]
    ids = [token for token in ids if token != getattr(decoder.config, "pad_token_id", None)]
    return torch.tensor([ids[:count]], device=input_device(decoder))


def _at_zero(module: nn.Module, args: tuple[Tensor, ...], kwargs: Keywords) -> tuple[tuple[Tensor, ...], Keywords]:
    """Given a large position, a dynamic rope would rewrite its buffers."""
    if "position_ids" in kwargs:
        return args, {**kwargs, "position_ids": torch.zeros_like(kwargs["position_ids"])}
    return (args[0], torch.zeros_like(args[1]), *args[2:]), kwargs


def _holders(model: nn.Module, call: _Call, ranks: Ranks) -> Ranks:
    """The ranks over which a layer's heads are split. Some plans split its weights, but give each rank all heads."""
    if ranks.agree(call.q):
        return ALONE
    if ranks.agree(call.k):
        raise UnsupportedModelError(model, "tensor parallelism splits its queries but not its keys")
    return ranks


def _obstacle(call: _Call, far: _Call, window: int | None) -> str | None:
    if call.options["is_causal"] is False:
        return "its attention is not causal"
    if call.options.get("sliding_window") not in (None, window):
        return "its attention and its cache disagree about the sliding window"
    if call.value_dim != call.k.shape[-1] or call.value_dim % 2:
        return "its keys and values do not have one even head size"
    gain = far.q.norm() / call.q.norm().clamp_min(1e-30)
    if max(relative_error(far.k, call.k), relative_error(far.q, gain * call.q) / 10) > 1e-3:
        return "its attention depends on absolute positions"
    return None


def _sliding_windows(config: PreTrainedConfig) -> dict[int, int | None]:
    """Of the layers that store keys, from the cache that the model asks for; some leave it out of their calls."""
    layers = enumerate(DynamicCache(config=config).layers)
    return {i: getattr(layer, "sliding_window", None) for i, layer in layers if isinstance(layer, CacheLayerMixin)}


def frequency_switch(config: PreTrainedConfig) -> int | None:
    for parameters in rope_parameters(config):
        if parameters.get("rope_type") == "longrope":
            return int(parameters["original_max_position_embeddings"])
        if "dynamic" in parameters.get("rope_type", ""):
            return int(config.max_position_embeddings)
    return None
