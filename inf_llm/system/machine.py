"""Facts about this machine."""

from __future__ import annotations

import ctypes
import functools
import mmap
import platform
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import psutil
import torch

_imagined_card: ContextVar[tuple[int, int] | None] = ContextVar("imagined_card", default=None)


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{name[1] if name else platform.processor()}, {torch.get_num_threads()} threads"


@functools.cache
def multiplies_halves(dtype: torch.dtype) -> bool:
    """Whether the processor has instructions for products of bfloat16 or float16."""
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported()) if torch.backends.mkldnn.is_available() else False
    return bool(torch.cpu._is_avx512_bf16_supported())


def peak_memory() -> dict[str, int]:
    """The most that this process has held, in bytes; on Linux and on GPUs, since `reset_peak_memory`."""
    if sys.platform == "linux" and (found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())):
        host = 1024 * int(found[1])
    elif sys.platform == "win32":
        host = psutil.Process().memory_info().peak_wset
    else:
        import resource

        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"peak_host_bytes": host, "peak_device_bytes": sum(map(torch.cuda.max_memory_allocated, _gpus_in_use()))}


def reset_peak_memory() -> None:
    release_freed_memory()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    for device in _gpus_in_use():
        torch.cuda.reset_peak_memory_stats(device)


def _gpus_in_use() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)


@functools.cache
def total_host_memory() -> int:
    """RAM, within the limits of the container or job, and of the process's address space."""
    return min(filter(None, (psutil.virtual_memory().total, _group_limit(), _address_limit())))


def free_host_memory() -> int:
    """What is still available of that."""
    used = psutil.Process().memory_info()
    left = (limit - taken for limit, taken in ((_group_limit(), used.rss), (_address_limit(), used.vms)) if limit)
    return max(min([psutil.virtual_memory().available, *left]), 0)


def _group_limit(root: Path = Path("/")) -> int | None:
    """The lowest limit of the process's control group and of those above it, in either version of cgroups."""
    limits = []
    for path in _limit_files(root):
        with suppress(OSError, ValueError):  # There is no such group in a container, or it says "max".
            limits.append(int(path.read_text()))
    return min(limits, default=None)


def _limit_files(root: Path) -> Iterator[Path]:
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for each in (group, *group.parents):
            if not controllers:
                yield root / "sys/fs/cgroup" / each / "memory.max"
            elif "memory" in controllers.split(","):
                yield root / "sys/fs/cgroup/memory" / each / "memory.limit_in_bytes"


def _address_limit() -> int | None:
    limit = psutil.Process().rlimit(psutil.RLIMIT_AS)[0] if hasattr(psutil, "RLIMIT_AS") else 0
    return limit if limit > 0 else None


def release_freed_memory() -> None:
    """glibc keeps what a program has freed, unless it is asked."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def forget(tensor: torch.Tensor) -> None:
    """Give back the memory of a tensor that is never read again. A file's pages would count as ours until it closes."""
    if sys.platform == "linux" and tensor.is_cpu and tensor.is_contiguous():
        start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(max(size, 0)), mmap.MADV_DONTNEED)


def device_memory(device: torch.device) -> tuple[int, int]:
    """A GPU's free and total bytes. What PyTorch holds idle counts as free."""
    if imagined := _imagined_card.get():
        return imagined
    free, total = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device), total


@contextmanager
def as_if_on_a_card(free: int, total: int) -> Iterator[None]:
    """For planning: meanwhile, every GPU is said to have this much memory."""
    token = _imagined_card.set((free, total))
    try:
        yield
    finally:
        _imagined_card.reset(token)


def free_disk_space(folder: str) -> int:
    path = Path(folder).expanduser().absolute()
    return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free
