"""How long work on documents tells a front end about itself."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from ...display.progress import Progress, unwatched


@dataclass(frozen=True)
class Reporter:
    """How a front end shows a remark and the progress of a long read. `waiting` is for work of no known length."""

    note: Callable[[str], None]
    progress: Callable[[], AbstractContextManager[Progress]]
    waiting: Callable[[str], AbstractContextManager[object]] = nullcontext


LOGGED = Reporter(logging.getLogger("inf_llm").warning, lambda: nullcontext(unwatched))


def spoken_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.0f} hours"
