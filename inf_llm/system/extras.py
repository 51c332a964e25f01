"""Optional packages are imported when they are used."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        advice = f"""install the {extra!r} extra, with `pip install ".[{extra}]"` in a clone of inf_llm"""
        raise ModuleNotFoundError(f"this needs {error.name}; {advice}", name=error.name) from error
