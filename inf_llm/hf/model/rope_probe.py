"""Finds how a layer rotates its keys, by comparing them with and without the model's own rotation."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from types import SimpleNamespace

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ...kernels.rope import Rope
from ...storage.json_files import Json

PROBE_POSITION = 7

# In bf16 the right layout is off by at most 0.3%, and the next best by at least 20%.
_TOLERANCE = 0.02

Layout = tuple[bool, bool, int]  # Interleaved pairs, trailing channels, direction; direction 0 is no rotation.


class Frequencies:
    """A rotary embedding's frequencies by layer type, computed afresh: casting a model rounds its own."""

    def __init__(
        self,
        rotary: nn.Module | None,
        base: float | None = None,
        distance_scale: float = 1.0,
        yarn: float | None = None,
    ) -> None:
        self._distance_scale = distance_scale
        self._ropes = dict[tuple[str, int, Layout], Rope]()
        self._rotary: object = SimpleNamespace(inv_freq=torch.zeros(0, dtype=torch.float32, device="cpu"))
        if rotary is None:
            return
        config: PreTrainedConfig = copy.deepcopy(rotary.config)
        for parameters in rope_parameters(config):
            if base is not None:
                parameters["rope_theta"] = base
            if yarn is not None:
                window = config.max_position_embeddings
                parameters |= {"rope_type": "yarn", "factor": float(yarn), "original_max_position_embeddings": window}
        with torch.device("cpu"):
            self._rotary = type(rotary)(config)

    def rope(self, layer_type: str | None, head_dim: int, layout: Layout) -> Rope:
        """Layers that rotate alike get the same object, and so share its tables."""
        prefix = f"{layer_type}_" if hasattr(self._rotary, f"{layer_type}_inv_freq") else ""
        if (prefix, head_dim, layout) not in self._ropes:
            frequencies = getattr(self._rotary, f"{prefix}inv_freq").float() * self._distance_scale
            gain = getattr(self._rotary, f"{prefix}attention_scaling", 1.0)
            self._ropes[prefix, head_dim, layout] = _build(frequencies, gain, head_dim, layout)
        return self._ropes[prefix, head_dim, layout]

    def find_layout(self, layer_type: str | None, plain: Tensor, rotated: Tensor) -> Layout | None:
        """The layout that takes `plain` [..., 1, D] to `rotated`, the same vectors at PROBE_POSITION."""
        errors = {}
        for layout in _layouts():
            rope = self.rope(layer_type, plain.shape[-1], layout)
            errors[layout] = relative_error(rope.rotate(rope.arrange(plain), PROBE_POSITION), rope.reorder(rotated))
        best = min(errors, key=errors.__getitem__)
        return best if errors[best] < _TOLERANCE else None


def rope_parameters(config: PreTrainedConfig) -> list[Json]:
    """One set, or one for each layer type."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [entry for entry in parameters.values() if isinstance(entry, dict)] or [parameters]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm().clamp_min(1e-30))


def _layouts() -> Iterator[Layout]:
    for direction in (1, -1):
        for trailing in (False, True):
            for interleaved in (False, True):
                yield interleaved, trailing, direction
    yield False, False, 0


def _build(frequencies: Tensor, gain: float, head_dim: int, layout: Layout) -> Rope:
    interleaved, trailing, direction = layout
    pairs = len(frequencies)
    channels = torch.arange(head_dim, device="cpu")
    turned, fixed = channels.roll(2 * pairs if trailing else 0).split([2 * pairs, head_dim - 2 * pairs])
    first, second = (turned[0::2], turned[1::2]) if interleaved else turned.chunk(2)
    half = len(fixed) // 2
    order = torch.cat([first, fixed[:half], second, fixed[half:]])
    padded = torch.nn.functional.pad(frequencies * direction, (0, half))
    return Rope(padded, None if torch.equal(order, channels) else order, gain)
