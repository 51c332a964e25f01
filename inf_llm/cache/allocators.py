"""Where planes live: on a device, in host memory that can be given back in parts, pinned, or in a mapped file."""

from __future__ import annotations

import math
import mmap
import os
import tempfile
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..kernels.pages import Allocator

HOST = torch.device("cpu")
_mappings = WeakIdKeyDictionary()


def in_memory(device: torch.device, pinned: bool = False) -> Allocator:
    """Host memory is mapped, so it is taken when it is first written, and does not linger in malloc's heap."""

    def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        with torch.inference_mode(False):  # An inference tensor could not be written outside that mode.
            if device != HOST or pinned or not size:
                return torch.empty(shape, dtype=dtype, device=device, pin_memory=pinned)
            try:
                mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
            except OSError as error:
                raise MemoryError(f"cannot map {size:,} bytes for keys and values: {error.strerror}") from error
            plane = torch.frombuffer(mapping, dtype=dtype).view(shape).detach()
        _mappings[plane] = mapping
        return plane

    return allocate


def give_back(plane: Tensor, slots: slice) -> None:
    """Return the memory of `plane[:, slots]` to the system, where it can take a part of a tensor."""
    if (mapping := _mappings.get(plane)) is not None and hasattr(mmap, "MADV_DONTNEED"):
        per_head, per_slot = (stride * plane.element_size() for stride in plane.stride()[:2])
        for head in range(len(plane)):
            start, stop = (head * per_head + min(at * per_slot, per_head) for at in (slots.start, slots.stop))
            start = start + -start % mmap.PAGESIZE
            stop = stop - stop % mmap.PAGESIZE
            if start < stop:
                mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)


def in_folder(folder: str) -> Allocator:
    """The files lose their names at once, so the space comes back when the tensor or the process goes."""
    path = Path(folder).expanduser()
    path.mkdir(parents=True, exist_ok=True)

    def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if not (count := math.prod(shape)):
            return torch.empty(shape, dtype=dtype, device=HOST)
        with tempfile.TemporaryDirectory(dir=path, ignore_cleanup_errors=True) as own, torch.inference_mode(False):
            with (Path(own) / "plane").open("wb") as file:
                if hasattr(os, "posix_fallocate"):  # A full disk is an error here, and a bus error at a later write.
                    os.posix_fallocate(file.fileno(), 0, count * dtype.itemsize)
            return torch.from_file(file.name, shared=True, size=count, dtype=dtype).view(shape).detach()

    return allocate
