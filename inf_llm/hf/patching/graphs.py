"""Decoding steps as CUDA graphs: the host launches one graph in place of a thousand kernels."""

from __future__ import annotations

import functools
import logging
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple, TypeVar, cast

import torch
from torch import nn

from ...attention.store import Store
from ...kernels.inputs import Buffers, Inputs
from ...settings.config import LOOKUPS
from ..model.identity import switches_of

logger = logging.getLogger("inf_llm")
Result = TypeVar("Result")

# A batch that shrinks keeps its shape for a while, since a few rows of padding cost less than a new recording.
_STEPS_TO_SHRINK = 64
_CHEAP_ROWS = 8


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    result: object


@dataclass
class _Recordings:
    """By the shape of a plan; None for one that has come only once. They hold while what they were `made_for` does.

    cuBLAS keeps a workspace for each stream, in the memory of the first graph that is recorded there. Another store's
    graphs are freed at another time, so each store has a `stream` of its own.
    """

    stream: torch.cuda.Stream
    made_for: object = None
    by_shape: dict[object, _Recording | None] = field(default_factory=dict)
    buffers: Buffers = field(default_factory=dict)


_recordings: weakref.WeakKeyDictionary[Store, _Recordings] = weakref.WeakKeyDictionary()
_failures: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
_reported: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


class Graphs:
    """Serves one call, during which the model does not change. What it records lasts as long as the store."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._recent_rows: deque[int] = deque(maxlen=_STEPS_TO_SHRINK)

    def can_serve(self, store: Store) -> bool:
        if not store.wants_graphs:
            return False
        if obstacle := self._obstacle(store):
            if _reported.get(self._model) != obstacle:
                _reported[self._model] = obstacle
                logger.warning("decoding runs without CUDA graphs: %s", obstacle)
            return False
        return True

    def inputs(self, store: Store, device: torch.device, rows: int) -> Inputs:
        self._recent_rows.append(min(rows, _CHEAP_ROWS))
        if store not in _recordings:
            _recordings[store] = _Recordings(torch.cuda.Stream(device))
        return Inputs(device, _recordings[store].buffers, max(self._recent_rows))

    def run(self, store: Store, inputs: Inputs, kind: str, forward: Callable[[], Result]) -> Result:
        """`forward` must take all that varies from `inputs`. The result is valid until the store's next pass.

        A shape is recorded when it comes a second time, apart for each `kind` of forward.
        """
        if not self.can_serve(store):  # Planning this very step may have filled the device.
            return forward()
        recordings = self._valid_recordings(store)
        shape = (kind, *inputs.keys)
        with torch.cuda.device(inputs.device):
            if shape not in recordings:
                result = self._rehearse(forward)
                recordings[shape] = None
                return result
            try:
                sibling = next(filter(None, recordings.values()), None)
                recording = recordings[shape] or _record(forward, sibling, _recordings[store].stream)
            except RuntimeError as error:
                _failures[self._model] = str(error).partition("\n")[0]
                inputs.forget_results()
                return forward()
            recordings[shape] = recording
            recording.graph.replay()
        return cast(Result, recording.result)

    def _valid_recordings(self, store: Store) -> dict[object, _Recording | None]:
        recordings = _recordings[store]
        now = (self._model_state, [pool.moves for pool in store.pools])
        if recordings.made_for != now:
            recordings.made_for = now
            recordings.by_shape = {}
        return recordings.by_shape

    def _obstacle(self, store: Store) -> str | None:
        placed = set(getattr(self._model, "hf_device_map", {}).values())
        if store.config.uses_far_keys or store.config.lookup not in LOOKUPS:
            return "this lookup runs a row at a time"
        if len(set(store.layout.devices)) > 1 or placed & {"cpu", "disk"} or store.layout.ranks.count > 1:
            return "the model's weights are not on one device"
        if any(pool.resident is not None for pool in store.pools):
            return "some blocks lie in host memory, which also makes each step slower"
        if self._has_hooks:
            return "the model has hooks, which a replayed step would skip"
        return _failures.get(self._model)

    @functools.cached_property
    def _has_hooks(self) -> bool:
        """Those of transformers act only when outputs are asked for, and ours do nothing on the host."""
        tables = (
            table for module in self._model.modules() for table in (module._forward_hooks, module._forward_pre_hooks)
        )
        homes = (str(getattr(hook, "__module__", "")) for table in tables for hook in table.values())
        return not all(home.startswith(("transformers.", "inf_llm.")) for home in homes)

    @functools.cached_property
    def _model_state(self) -> int:
        """A graph holds the addresses of the weights, and the path that switches such as an adapter's chose."""
        addresses = [x.data_ptr() for x in chain(self._model.parameters(), self._model.buffers())]
        switches = [(id(module), switches_of(module)) for module in self._model.modules()]
        return hash((*addresses, *switches, torch.is_autocast_enabled("cuda")))

    def _rehearse(self, forward: Callable[[], Result]) -> Result:
        """Compiles the kernels, and finds a model that waits for the device before it can spoil a recording."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            before = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = forward()
            finally:
                torch.cuda.set_sync_debug_mode(before)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            _failures[self._model] = "the model waits for the device within a step"
        return result


def _record(forward: Callable[[], object], sibling: _Recording | None, stream: torch.cuda.Stream) -> _Recording:
    """It shares its memory with the `sibling`, since only one runs at a time."""
    graph = torch.cuda.CUDAGraph()
    memory = sibling.graph.pool() if sibling else None
    # If a capture fails at its end, torch stays on the capturing stream. The outer context leaves it.
    with (
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(graph, pool=memory, stream=stream, capture_error_mode="thread_local"),
    ):
        result = forward()
    return _Recording(graph, result)
