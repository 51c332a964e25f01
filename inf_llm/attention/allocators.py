"""Where planes live: device memory, pinned host memory, or a mapped file."""

from __future__ import annotations

import math
import mmap
import os
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from ..kernels.pages import Allocator


def in_memory(device: torch.device, pinned: bool = False) -> Allocator:
    def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):  # An inference tensor could not be written outside that mode.
            return torch.empty(shape, dtype=dtype, device=device, pin_memory=pinned)

    return allocate


def in_folder(folder: str) -> Allocator:
    """The files have no names, so the space comes back when the tensor or the process goes."""
    path = Path(folder).expanduser()
    path.mkdir(parents=True, exist_ok=True)

    def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return torch.empty(shape, dtype=dtype, device="cpu")
        with tempfile.TemporaryFile(dir=path) as file, torch.inference_mode(False):
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):  # A full disk is an error here, and a bus error at a later write.
                os.posix_fallocate(file.fileno(), 0, size)
            return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype).view(shape)

    return allocate
