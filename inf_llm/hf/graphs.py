"""Decoding steps as CUDA graphs: the host launches one graph in place of a thousand kernels."""

from __future__ import annotations

import logging
import warnings
import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..attention.store import Store
from ..config import LOOKUPS
from ..kernels.inputs import Buffers, Inputs

logger = logging.getLogger("inf_llm")
_given_up: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Graphs:
    """The graphs of one running batch, one for each shape of plan. A shape is recorded when it comes a second time."""

    def __init__(self, model: nn.Module, store: Store) -> None:
        self.buffers: Buffers = {}
        self._model, self._store, self._moves = model, store, 0
        self._recorded: dict[object, tuple[torch.cuda.CUDAGraph, Tensor] | None] = {}

    def can_serve(self) -> bool:
        config, devices = self._store.config, {*self._store.layout.devices}
        if config.graphs is False or all(device.type != "cuda" for device in devices) or self._model in _given_up:
            return False
        if config.uses_far_keys or config.lookup not in LOOKUPS:
            return self._give_up("this lookup runs a row at a time")
        if len(devices | {*getattr(self._model, "hf_device_map", {}).values()} & {"cpu", "disk"}) > 1:
            return self._give_up("the model's weights are not on one device")
        return all(pool.resident is None for pool in self._store.pools)

    def run(self, inputs: Inputs, forward: Callable[[], Tensor]) -> Tensor:
        """The result is valid until the next call. `forward` must take all that varies from `inputs`."""
        if not self.can_serve():  # Planning this very step may have filled the device.
            return forward()
        if (moves := sum(pool.moves for pool in self._store.pools)) != self._moves:
            self._moves, self._recorded = moves, {}
        with torch.cuda.device(inputs.device):
            if (key := tuple(inputs.keys)) not in self._recorded:
                self._recorded[key] = None
                return self._rehearse(forward)
            if (recorded := self._recorded[key]) is None:
                graph, shared = torch.cuda.CUDAGraph(), next(filter(None, self._recorded.values()), None)
                try:
                    with torch.cuda.graph(graph, pool=shared and shared[0].pool(), capture_error_mode="thread_local"):
                        recorded = self._recorded[key] = graph, forward()
                except RuntimeError as error:
                    self._give_up(str(error).partition("\n")[0])
                    return forward()
            recorded[0].replay()
        return recorded[1]

    def _rehearse(self, forward: Callable[[], Tensor]) -> Tensor:
        """Compiles the kernels, and finds a model that waits for the device before it can spoil a recording."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            before = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = forward()
            finally:
                torch.cuda.set_sync_debug_mode(before)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            self._give_up("the model waits for the device within a step")
        return result

    def _give_up(self, reason: str) -> bool:
        logger.warning("decoding runs without CUDA graphs: %s", reason)
        _given_up.add(self._model)
        return False
