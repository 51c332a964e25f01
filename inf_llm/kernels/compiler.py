"""Compiles our C kernels for this processor, at first use."""

from __future__ import annotations

import ctypes
import functools
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

logger = logging.getLogger("inf_llm")

_NATIVE = "-mcpu=native" if platform.machine().lower() in ("arm64", "aarch64") else "-march=native"
_FLAGS = ("-O2", _NATIVE, "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC")
_NO_MEMORY = 2  # As in heads.h.


class Build(NamedTuple):
    """A file's `run`, which takes a packed Call and gives 0 if that fits; or else the `problem`."""

    run: Callable[[bytes], int] | None
    has_threads: bool = False
    problem: str = ""


@functools.cache
def compiled(source: str, **sizes: int) -> Callable[[bytes], int] | None:
    """None with no C compiler. It takes under a second, so nothing is kept that another processor might load."""
    result = build(source, **sizes)
    if result.run is None:
        report = logger.warning if os.environ.get("CC") else logger.info  # A compiler that was named should work.
        report("%s cannot be compiled, so PyTorch's kernels run in its place: %s", source, result.problem)
    return result.run


def build(source: str, **sizes: int) -> Build:
    command = [*compiler_command(), *_FLAGS, *(f"-D{name}={size}" for name, size in sizes.items())]
    problem = ""
    for threading in _ways_to_thread():
        try:
            return Build(_load([*command, *threading], source), has_threads=bool(threading))
        except subprocess.CalledProcessError as error:
            problem = error.stderr.strip().partition("\n")[0] or str(error)
        except (OSError, AttributeError) as error:
            problem = str(error)
    return Build(None, problem=problem)


def _ways_to_thread() -> list[tuple[str, ...]]:
    """On macOS a second OpenMP library aborts the process, so none is linked. The one that PyTorch loaded is called."""
    if platform.system() == "Darwin":
        return [("-Xclang", "-fopenmp", "-undefined", "dynamic_lookup"), ()]
    return [("-fopenmp",), ()]


def compiler_command() -> list[str]:
    """In a Windows path a backslash escapes nothing."""
    words = shlex.split(os.environ.get("CC") or "cc", posix=platform.system() != "Windows")
    return [word.strip('"') for word in words]


def _load(command: Sequence[str], source: str) -> Callable[[bytes], int]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        paths = "-x", "c", str(Path(__file__).with_name(source)), "-o", str(Path(folder) / "kernel.so")
        subprocess.run([*command, *paths, "-lm"], check=True, capture_output=True, text=True, errors="replace")
        return ctypes.CDLL(paths[-1]).run


def fail(status: int, misfit: str) -> NoReturn:
    """For a kernel that did not give 0."""
    raise MemoryError("a kernel cannot get its working memory") if status == _NO_MEMORY else ValueError(misfit)
