"""GPUs made of tagged host memory. They refuse mixed operands, count waits, and record and replay graphs."""

import warnings
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA, SECOND = torch.device("cuda:0"), torch.device("cuda:1")
WAITING = {"item", "tolist", "numpy", "nonzero", "equal", "__bool__", "__int__", "__float__", "__index__"}


def tensors_in(*things):
    return [x for x in tree_leaves(things) if isinstance(x, Tensor) and not isinstance(x, CausalBias)]


def has_tag(x, tag="on_gpu"):
    """The tag's value: for `on_gpu`, the device."""
    with torch._C.DisableTorchFunction():
        return getattr(x.untyped_storage(), tag, False)


def tagged(result, tag="on_gpu", value=CUDA):
    with torch._C.DisableTorchFunction():
        for x in tensors_in(result):
            setattr(x.untyped_storage(), tag, value)
    return result


class SimulatedGpu(TorchFunctionMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.waits, self.graphs, self.replays = [], [], 0
        self.memory = 2**34, 2**34  # Free and total.
        self.stream = "default"
        self.capture_fails = False  # At its end.
        self._reports_waits, self._is_capturing = 0, False
        stubs = {
            "CUDAGraph": lambda: Graph(self),
            "graph": self._capture,
            "Stream": lambda device: ("a stream of", device),
            "current_stream": lambda: self.stream,
            "stream": self._on_stream,
            "device": type("device", (nullcontext,), {}),
            "get_device_capability": lambda *_: (8, 0),
            "mem_get_info": lambda *_: self.memory,
            "memory_reserved": lambda *_: 0,
            "memory_allocated": lambda *_: 0,
            "get_sync_debug_mode": lambda: self._reports_waits,
            "set_sync_debug_mode": lambda mode: setattr(self, "_reports_waits", mode),
        }
        for name, stub in stubs.items():
            monkeypatch.setattr(torch.cuda, name, stub)
        monkeypatch.setattr(torch, "Generator", _generator_class())

    def load(self, model, device=CUDA):
        tagged([*model.parameters(), *model.buffers()], value=device)
        return model

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__":
            answers = {"device": has_tag(args[0]), "is_cuda": True, "is_cpu": False}
            attribute = getattr(func.__self__, "__name__", "")
            return answers[attribute] if attribute in answers and has_tag(args[0]) else func(*args)
        if name in ("to", "cpu"):
            return self._move(args[0], *(args[1:] if name == "to" else ["cpu"]), **kwargs)
        if kwargs.pop("pin_memory", False):
            return tagged(func(*args, **kwargs), "pinned")
        operands = tensors_in(args, kwargs)
        is_here = next(filter(None, map(has_tag, operands)), False)
        if name == "copy_":
            if bool(has_tag(args[0])) != bool(has_tag(args[1])):
                self._cross(kwargs.get("non_blocking") and (has_tag(args[0]) or has_tag(args[0], "pinned")))
            return func(*args, **kwargs)
        if is_here and any(x.ndim and has_tag(x) != is_here for x in operands):
            raise RuntimeError(f"{name} got tensors on both devices")
        if is_here and (name in WAITING or (name in ("__getitem__", "__setitem__") and _is_read_by_host(args[1]))):
            self._wait(name)
        if kwargs.get("device") is not None:
            is_here, kwargs["device"] = _gpu_named(kwargs["device"]), "cpu"
            if is_here and name in ("tensor", "as_tensor"):
                self._cross(False)
        if getattr(kwargs.get("generator"), "on_gpu", bool(is_here)) != bool(is_here):
            raise RuntimeError(f"{name} got a generator on another device")
        result = func(*args, **kwargs)
        return tagged(result, value=is_here) if is_here else result

    def _move(self, x, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = has_tag(args[0]) or "cpu", args[0].dtype
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        is_here = has_tag(x) if device is None else _gpu_named(device)
        if bool(is_here) != bool(has_tag(x)):
            self._cross(non_blocking and is_here)
        result = x.to(dtype or x.dtype, copy=copy or is_here != has_tag(x))
        return tagged(result, value=is_here) if is_here else result

    def _cross(self, is_queued):
        assert not self._is_capturing, "a graph would keep the address of host memory"
        if not is_queued:
            self._wait("copy")

    def _wait(self, name):
        if self._is_capturing:
            raise RuntimeError("operation not permitted when stream is capturing")
        if self._reports_waits:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        self.waits.append(name)

    @contextmanager
    def _on_stream(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    @contextmanager
    def _capture(self, graph, stream=("a stream of", CUDA), **_):
        """As in torch, a capture that fails at its end leaves its own stream in use.

        Its default stream stays on the first device, and a stream records only its own device's work.
        """
        graph.device = stream[1]
        before, self.stream, self._is_capturing = self.stream, "capturing", True
        try:
            with graph:
                yield
        finally:
            self._is_capturing = False
            graph.undo()
        if self.capture_fails:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.stream = before
        self.graphs.append(graph)


class Graph(TorchDispatchMode):
    """As on a GPU, recording has no effect, and replaying runs no Python: the same operators on the same memory."""

    def __init__(self, gpu):
        super().__init__()
        self.calls, self._gpu, self._overwritten = [], gpu, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(has_tag(x) not in (False, self.device) for x in tensors_in(args, kwargs)):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            target = kwargs.get("out", args[0])
            self._overwritten.append((target, target.clone()))
        result = func(*args, **kwargs)
        given = {x.untyped_storage().data_ptr() for x in tensors_in(args, kwargs)}
        fresh = [x for x in tensors_in(result) if x.untyped_storage().data_ptr() not in given]
        if fresh or func._schema.is_mutable:
            self.calls.append((func, args, kwargs, fresh))
        return result

    def undo(self):
        with torch._C.DisableTorchFunction():
            while self._overwritten:
                Tensor.copy_(*self._overwritten.pop())
            for x in tensors_in([outputs for *_, outputs in self.calls]):
                x.fill_(torch.nan if x.is_floating_point() else 0)  # It was never computed.

    def pool(self):
        return 0, 0

    def replay(self):
        self._gpu.replays += 1
        with torch._C.DisableTorchFunction():
            for func, args, kwargs, outputs in self.calls:
                for output, value in zip(outputs, tensors_in(func(*args, **kwargs)), strict=False):
                    output.copy_(value)


def _gpu_named(device):
    device = torch.device(device)
    return device.type == "cuda" and torch.device("cuda", device.index or 0)


def _is_read_by_host(index):
    """A list has to be copied to the device, a mask has to be counted, and a lone number is read."""
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(x, list) or (isinstance(x, Tensor) and (x.dtype == torch.bool or not x.ndim)) for x in parts)


def _generator_class():
    class Generator(torch._C.Generator):
        def __new__(cls, device="cpu"):
            generator = super().__new__(cls, "cpu")
            generator.on_gpu = torch.device(device).type == "cuda"
            return generator

    return Generator
