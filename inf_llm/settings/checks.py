"""Checks what a user gives, before any weights load."""

from __future__ import annotations

import difflib
import logging
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from .config import LOOKUPS, SETTINGS, USER_LOOKUPS, USER_SEARCHES, Settings

logger = logging.getLogger("inf_llm")

_CHOICES: dict[str, tuple[object, ...]] = {
    "type": ("inf-llm", "stream-llm", "infinite-lm", "origin"),
    "memory": ("auto", "full", "index", "skim"),
    "block_dtype": ("bfloat16", "int8"),
    "index_bits": (0, 2, 4),
}
_MINIMUM = {
    "budget": 2,
    "reread": 0,
    "n_init": 0,
    "n_local": 1,
    "block_size": 1,
    "topk": 0,
    "exc_block_size": 1,
    "piece_size": 1,
    "piece_lead": 0,
    "repr_topk": 1,
    "bulk_probes": 0,
    "lookup_interval": 1,
    "shortlist": 0,
    "max_cached_block": 0,
    "index_bits": 0,
}
_MAX_PINNED = 0.75
_POSITIVE = ("base", "distance_scale", "yarn")
_SWITCHES = ("fattn", "graphs", "offload", "pin_memory", "onednn")

# thunlp/InfLLM passes its whole `model:` section to patch_hf, these keys included.
_LOADER_KEYS = ("path", "tokenizer_path", "model_center")
_WITHOUT_EFFECT = {
    "async_global_stream": "retrieved and local keys share one attention call",
    "cache_strategy": "the block that was used longest ago is evicted",
    "chunk_topk_calc": "each step runs its own lookup",
    "faiss": "lookups need no index of that kind",
    "perhead": "the mass lookup selects per KV head, and the paper lookup for all heads at once",
    "score_decay": "the block that was used longest ago is evicted",
}

ACCEPTED = (*SETTINGS, "budget", *_LOADER_KEYS, *_WITHOUT_EFFECT)


def check_settings(settings: Settings) -> dict[str, Any]:
    """The settings that take effect, with every name and value checked. A value of None asks for the default."""
    reject_unknown(settings, ACCEPTED, "setting")
    if settings.get("model_center"):
        raise ValueError("model_center models are not supported; load the model with transformers")
    given = {name: value for name, value in settings.items() if value is not None}
    for name in sorted(given.keys() & _WITHOUT_EFFECT):
        logger.warning("%s has no effect: %s", name, _WITHOUT_EFFECT[name])
    given = {name: value for name, value in given.items() if name in (*SETTINGS, "budget")}
    if given.get("type") == "inf_llm":
        given["type"] = "inf-llm"
    for name, value in given.items():
        _check_value(name, value)
        _check_fraction(name, value)
    if "offload_dir" in given:
        given["offload_dir"] = str(given["offload_dir"])
    return given


def reject_unknown(names: Iterable[object], valid: Collection[str], what: str) -> None:
    """Raise for the first name that is not valid, with the nearest one that is."""
    for name in names:
        if name not in valid:
            nearest = difflib.get_close_matches(str(name), valid, n=1, cutoff=0.5)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(valid)}"
            raise ValueError(f"unknown {what} {name!r}; {hint}")


def require_count(name: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}")


def _check_value(name: str, value: object) -> None:
    if name in _MINIMUM:
        require_count(name, value, _MINIMUM[name])
    if name in _CHOICES and value not in _CHOICES[name]:
        raise ValueError(f"{name} must be one of {', '.join(map(str, _CHOICES[name]))}, not {value!r}")
    if name == "lookup":
        reject_unknown([str(value)], [*LOOKUPS, *USER_LOOKUPS], "lookup")
    if name == "search" and str(value) not in USER_SEARCHES:
        raise ValueError(f"unknown search {value!r}; register it with inf_llm.register_search, or name its --plugin")
    if name in _SWITCHES and not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {value!r}")


def _check_fraction(name: str, value: object) -> None:
    number = value if isinstance(value, int | float) and not isinstance(value, bool) else math.nan
    if name in _POSITIVE and not 1e-6 <= number < math.inf:
        raise ValueError(f"{name} must be a positive number, not {value!r}")
    if name == "memory_limit" and not 0 <= number < math.inf:
        raise ValueError(f"memory_limit must be a number of GiB, not {value!r}")
    if name == "pinned_share" and not 0 <= number <= _MAX_PINNED:
        raise ValueError(f"pinned_share must be between 0 and {_MAX_PINNED}, not {value!r}")


def registered_name(given: object, registry: Mapping[str, type], register: Callable[[str, Any], None]) -> str:
    """Of a user's class. It is registered if need be, under a name that no other class has."""
    name = next((name for name, known in registry.items() if known is given), getattr(given, "__name__", "?"))
    while registry.get(name, given) is not given:
        name += "_"
    register(name, given)
    return name
