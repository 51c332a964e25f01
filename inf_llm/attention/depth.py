"""The one rule of `memory="auto"`: how much of a row is read and kept, by its length alone."""

from __future__ import annotations

import sys
from collections.abc import Collection
from dataclasses import dataclass

import torch

from ..config import AttentionConfig
from ..system.machine import device_memory, total_host_memory

_GIB = 2**30
_HOST_SHARE = 4  # One part in this many of the machine's memory, by default. The rest is for weights and other rows.
_DEVICE_SHARE = 2
# The heads lie in about the lower half of the layers, so no row takes longer to read than the longest that is stored.
_INDEXED_TIMES = 2

_READINGS = {
    "index": "indexed, and answered from the passages that are found",
    "skim": "skimmed, and a passage is found only if it shares words with the request",
}


@dataclass(frozen=True)
class Depths:
    """A row is stored whole while it has fewer tokens than `stored`, which would take `limit` bytes."""

    config: AttentionConfig
    stored: int = sys.maxsize
    limit: int = 0

    @classmethod
    def of(cls, config: AttentionConfig, bytes_per_token: float, devices: Collection[torch.device]) -> Depths:
        if config.memory != "auto":
            return cls(config)
        limit = memory_limit(config, devices)
        # What fits the budget takes no more than a view would.
        return cls(config, max(int(limit / max(bytes_per_token, 1)), config.budget + config.block_size + 1), limit)

    def at(self, length: int) -> tuple[AttentionConfig, int]:
        """The settings for a row this long, and the length at which they end."""
        if length < self.stored:
            return self.config, self.stored
        if length < _INDEXED_TIMES * self.stored:
            return self.config.stepped_down("index"), _INDEXED_TIMES * self.stored
        return self.config.stepped_down("skim"), sys.maxsize

    def explain(self, length: int) -> str:
        return (
            f"the keys and values of {length:,} tokens would pass memory_limit={self.limit / _GIB:.2g} (GiB), so the "
            f"text is {_READINGS[self.at(length)[0].memory]}; raise that setting, or set memory to full, index or skim"
        )


def memory_limit(config: AttentionConfig, devices: Collection[torch.device]) -> int:
    """In bytes, for one row. The default goes by what the machine has, and never by what is free just now."""
    if config.memory_limit is not None:
        return int(config.memory_limit * _GIB)
    gpus = (device for device in set(devices) if device.type == "cuda")
    return total_host_memory() // _HOST_SHARE + sum(device_memory(gpu)[1] for gpu in gpus) // _DEVICE_SHARE
