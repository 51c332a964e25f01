"""Completes checked settings with defaults that fit a model's trained window."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

from .config import STORING, USER_LOOKUPS, AttentionConfig, Settings

logger = logging.getLogger("inf_llm")

_MAX_REREAD = 2048  # By default. It bounds the time to a first token.
_MAX_LEAD = 256  # By default.
_LEAST_SHORTLIST = 64  # Blocks, by default.
_SIZES_OF_A_BUDGET = ("budget", "n_local", "topk")


def fit(settings: Settings, window: int) -> AttentionConfig:
    """Complete checked settings with defaults for a model trained on `window` tokens."""
    given = dict(settings)
    window = int(window * given.get("yarn", 1.0) / given.get("distance_scale", 1.0))
    budget = given.pop("budget", None)
    _fill_method(given)
    _fill_windows(given, settings, window)
    if budget is not None:
        _divide(budget, given)
    _fill_sizes(given, window)
    given["reread"] = _fit_reread(given)
    given["memory"] = _fit_memory(given)
    given["shortlist"] = _fit_shortlist(given)
    _fill_pieces(given)
    step = _clamp(window // 8, 1, 512)
    config = AttentionConfig(**{"exc_block_size": step, **given})
    if config.type == "origin":
        return config
    return _within(config, window, "exc_block_size" not in given, "budget" if budget else "topk or n_local")


def _within(config: AttentionConfig, window: int, may_shorten_steps: bool, remedy: str) -> AttentionConfig:
    """So that no step uses a position beyond the trained window."""
    if config.n_local > window:
        raise ValueError(f"n_local={config.n_local} exceeds the model's trained window of {window} tokens")
    excess = config.reach - window
    if config.uses_far_keys or excess <= 0:
        return config
    if config.type == "stream-llm" and excess < config.n_local // 2:
        logger.warning(f"n_local is lowered by {excess} so that sinks, window and one step fit {window} positions")
        return replace(config, n_local=config.n_local - excess)
    if may_shorten_steps and excess < config.exc_block_size:
        return replace(config, exc_block_size=config.exc_block_size - excess)
    raise ValueError(
        f"n_init + n_local + (topk + 1) * block_size + exc_block_size = {config.n_init} + {config.n_local} + "
        f"{config.topk + 1} * {config.block_size} + {config.exc_block_size} = {config.reach} positions, beyond the "
        f"model's trained window of {window}; lower {remedy}"
    )


def _fill_method(given: dict[str, Any]) -> None:
    if "repr_topk" in given:
        given.setdefault("lookup", "paper")
    if given.get("type", "inf-llm") != "inf-llm":
        given["topk"] = 0
    elif given.get("lookup") == "paper":
        given.setdefault("lookup_interval", 1)


def _fill_windows(given: dict[str, Any], asked: Settings, window: int) -> None:
    if given.get("type", "inf-llm") != "inf-llm" or given.get("lookup", "mass") != "mass":
        return
    if not asked.keys() & _SIZES_OF_A_BUDGET:
        given["exact_window"] = window
    if given.get("memory", "auto") in STORING and not asked.keys() & {"reread", "search"}:
        given["viewless_window"] = window


def _fit_memory(given: Settings) -> str:
    """Only the default lookup with views can step down, and one who names a folder for the blocks wants them kept."""
    memory: str = given.get("memory", "auto")
    has_views = given["reread"] and given.get("lookup", "mass") == "mass"
    is_on_disk = "offload_dir" in given and "memory_limit" not in given
    return "full" if memory == "auto" and (is_on_disk or not has_views) else memory


def _fit_shortlist(given: Settings) -> int:
    shortlist: int = given.get("shortlist", max(2 * given["topk"], _LEAST_SHORTLIST))
    if 0 < shortlist < given["topk"]:
        raise ValueError(f"shortlist must be 0, for all blocks, or at least topk={given['topk']}, not {shortlist}")
    return shortlist


def _fill_sizes(given: dict[str, int], window: int) -> None:
    block_size = given.setdefault("block_size", _clamp(window // 32, 1, 32))
    sinks = given.setdefault("n_init", min(window // 32, 64))
    local = given.setdefault("n_local", _clamp(window // 4, 1, 4096))
    spare = window - sinks - local - block_size
    given.setdefault("topk", max(min(window // 4, 4096, spare // 2) // block_size, 1))


def _fill_pieces(given: dict[str, int]) -> None:
    """docs/quality.md has the curve that these were chosen on."""
    budget = given["n_init"] + given["topk"] * given["block_size"] + given["n_local"]
    size = given.setdefault("piece_size", max(budget // 4, 1))
    lead = given.setdefault("piece_lead", min(budget // 4, _MAX_LEAD))
    if size + lead > budget:
        raise ValueError(f"piece_size + piece_lead = {size} + {lead} must fit the budget of {budget}")


def _divide(budget: int, given: dict[str, int]) -> None:
    """A few sinks; of the rest, half for blocks and half for the window. Sizes that are given stand."""
    block_size = given.setdefault("block_size", _clamp(budget // 16, 1, 32))
    rest = budget - given.setdefault("n_init", min(budget // 32, 64))
    topk = given.setdefault("topk", (rest - given.get("n_local", rest // 2)) // block_size)
    left = rest - topk * block_size
    unused = left - given.setdefault("n_local", left)
    if topk < 0 or left < 1 or not 0 <= unused < block_size:
        sizes = ", ".join(
            f"{name}={given[name]}" for name in ("n_init", "n_local", "topk", "block_size") if name in given
        )
        raise ValueError(f"budget={budget} is not n_init + n_local + topk * block_size, with {sizes}")


def _fit_reread(given: Settings) -> int:
    size, topk = given["block_size"], given["topk"]
    is_only_viewed = given.get("memory", "auto") not in STORING
    reread: int = given.get("reread", default_reread(given))
    if not topk or given.get("lookup") == "paper":
        reread = 0
    if reread and not size <= reread <= topk * size:
        raise ValueError(
            f"reread must be 0, or from block_size to topk * block_size ({size} to {topk * size}), not {reread}"
        )
    if is_only_viewed and (not reread or given.get("lookup") in USER_LOOKUPS):
        raise ValueError(
            f"memory={given['memory']} answers from passages alone, so it needs type=inf-llm, lookup=mass and reread"
        )
    if "search" in given and not reread:
        raise ValueError("a search finds the passages of a view, so it needs type=inf-llm, reread and no paper lookup")
    return reread


def default_reread(given: Settings) -> int:
    if given.get("lookup") in USER_LOOKUPS and "search" not in given:  # A view would hide the lookup's effect.
        return 0
    size: int = given["block_size"]
    blocks: int = given["topk"]
    if given.get("memory", "auto") in STORING:
        blocks = max(blocks * (3 if "search" in given else 1) // 4, 1)
    return size * min(blocks, max(_MAX_REREAD // size, 1))


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
