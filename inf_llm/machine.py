"""Facts about this machine, for manifests and benchmark records."""

from __future__ import annotations

import platform
import re
import sys
from pathlib import Path

import torch


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{name[1] if name else platform.processor()}, {torch.get_num_threads()} threads"


def peak_memory() -> dict[str, int]:
    """The most that this process has held, in bytes."""
    if sys.platform == "win32":
        import psutil

        host = psutil.Process().memory_info().peak_wset
    else:
        import resource

        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    return {"peak_host_bytes": host, "peak_device_bytes": sum(map(torch.cuda.max_memory_allocated, devices))}
