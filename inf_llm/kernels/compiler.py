"""Compiles our C kernels for this processor, at first use."""

from __future__ import annotations

import ctypes
import functools
import logging
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

logger = logging.getLogger("inf_llm")

_FLAGS = ("-O2", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC")
_NO_MEMORY = 2  # As in heads.h.


@functools.cache
def compiled(source: str, **sizes: int) -> Callable[[bytes], int] | None:
    """The file's `run`; None if there is no C compiler with OpenMP. It takes a packed Call, and gives 0 if that fits.

    Compiling takes under a second, so nothing is kept that another processor might load.
    """
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *(f"-D{name}={n}" for name, n in sizes.items())]
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            paths = "-x", "c", str(Path(__file__).with_name(source)), "-o", str(Path(folder) / "kernel.so")
            subprocess.run([*command, *paths, "-lm"], check=True, capture_output=True)
            return ctypes.CDLL(paths[-1]).run
    except (OSError, AttributeError, subprocess.CalledProcessError) as error:
        report = logger.warning if os.environ.get("CC") else logger.info  # A compiler that was named should work.
        report("%s cannot be compiled, so PyTorch's kernels run in its place: %s", source, error)
        return None


def fail(status: int, misfit: str) -> NoReturn:
    """For a kernel that did not give 0."""
    raise MemoryError("a kernel cannot get its working memory") if status == _NO_MEMORY else ValueError(misfit)
