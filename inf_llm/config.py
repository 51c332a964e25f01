"""Attention settings: checked once, fitted to a model's trained window, then frozen."""

from __future__ import annotations

import difflib
import functools
import logging
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

logger = logging.getLogger("inf_llm")
Settings = Mapping[str, Any]  # By name, as a user gave them.

CHUNK_SIZE = 1024  # Tokens in one pass, by default.
MAX_TOKENS = 2**25  # Of a row that is searched.
MAX_HEADS = 6  # That a search uses.
TEXT_BYTES = 20  # About what a token's id, text and words take.
_KEY_BYTES = 900  # For a token, of the heads that a search uses.
LOOKUPS = ("mass", "paper")
USER_LOOKUPS: dict[str, type] = {}
USER_SEARCHES: dict[str, type] = {}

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
_MAX_REREAD = 2048  # By default. It bounds the time to a first token.
_MAX_LEAD = 256  # By default.
_MAX_PINNED = 0.75
_LEAST_SHORTLIST = 64  # Blocks, by default.
_CLOSING = 128  # Tokens at most, at a prompt's end, that look up blocks. A request is usually among them.
_SIZES_OF_A_BUDGET = ("budget", "n_local", "topk")
_STORING = ("auto", "full")
_POSITIVE = ("base", "distance_scale")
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


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """The settings of docs/settings.md. None means that the device decides.

    Two fields follow from what was not given. With no budget, a row is exact up to `exact_window` tokens. Where blocks
    are stored and no view is asked for, a row has none up to `viewless_window` tokens.
    """

    type: str = "inf-llm"
    lookup: str = "mass"
    search: str | None = None
    n_init: int
    n_local: int
    block_size: int
    topk: int
    exc_block_size: int
    piece_size: int = 1
    piece_lead: int = 0
    reread: int = 0
    pinned_share: float = 0.5
    memory: str = "full"
    memory_limit: float | None = None
    shortlist: int = 0
    bulk_probes: int = 0
    lookup_interval: int = 16
    repr_topk: int = 4
    base: float | None = None
    distance_scale: float = 1.0
    exact_window: int = 0
    viewless_window: int = 0

    block_dtype: str | None = None
    index_bits: int | None = None
    offload: bool | None = None
    offload_dir: str | None = None
    max_cached_block: int | None = None
    pin_memory: bool = True
    fattn: bool | None = None
    graphs: bool | None = None
    onednn: bool | None = None

    @functools.cached_property
    def budget(self) -> int:
        return self.n_init + self.topk * self.block_size + self.n_local

    @property
    def reach(self) -> int:
        """The most consecutive positions that one step can use."""
        return self.budget + self.block_size + self.exc_block_size

    @property
    def piece_room(self) -> int:
        """The most tokens in the short prompt that a piece is read as."""
        return self.budget + self.block_size

    @property
    def uses_far_keys(self) -> bool:
        """Whether keys outside the window share one distance instead of taking consecutive positions."""
        return self.type == "infinite-lm" or (self.type == "inf-llm" and self.lookup == "paper")

    @property
    def retrieves(self) -> bool:
        """Whether stored keys and values come back into view."""
        return self.topk > 0 and self.memory in _STORING

    @functools.cached_property
    def looks_per_token(self) -> bool:
        is_per_token = self.lookup == "mass" or getattr(USER_LOOKUPS.get(self.lookup), "is_per_token", False)
        return self.retrieves and is_per_token

    @property
    def closing(self) -> int:
        """The tokens at the end of a prompt that count as its request."""
        return min(_CLOSING, self.n_local)

    @functools.cached_property
    def exact_up_to(self) -> int:
        """A row of so many tokens gets the stock model's result."""
        return max(self.budget + self.block_size, self.exact_window)

    @property
    def keeps_blocks(self) -> bool:
        return self.type == "origin" or self.retrieves

    def fits(self, length: int) -> bool:
        """Whether the last token of a row this long can see all the others."""
        return length <= self.exact_up_to

    def blocks_at(self, length: int) -> int:
        """Whole blocks that have left the window of a row this long."""
        return max(length - self.n_init - self.n_local, 0) // self.block_size

    @classmethod
    def fit(cls, settings: Settings, window: int) -> AttentionConfig:
        """Complete checked settings with defaults for a model trained on `window` tokens."""
        given = dict(settings)
        window = int(window / given.get("distance_scale", 1.0))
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
        config = cls(**{"exc_block_size": step, **given})
        if config.type == "origin":
            return config
        return config._within(window, "exc_block_size" not in given, "budget" if budget else "topk or n_local")

    def _within(self, window: int, may_shorten_steps: bool, remedy: str) -> AttentionConfig:
        """So that no step uses a position beyond the trained window."""
        if self.n_local > window:
            raise ValueError(f"n_local={self.n_local} exceeds the model's trained window of {window} tokens")
        excess = self.reach - window
        if self.uses_far_keys or excess <= 0:
            return self
        if self.type == "stream-llm" and excess < self.n_local // 2:
            logger.warning(f"n_local is lowered by {excess} so that sinks, window and one step fit {window} positions")
            return replace(self, n_local=self.n_local - excess)
        if may_shorten_steps and excess < self.exc_block_size:
            return replace(self, exc_block_size=self.exc_block_size - excess)
        raise ValueError(
            f"n_init + n_local + (topk + 1) * block_size + exc_block_size = {self.n_init} + {self.n_local} + "
            f"{self.topk + 1} * {self.block_size} + {self.exc_block_size} = {self.reach} positions, beyond the "
            f"model's trained window of {window}; lower {remedy}"
        )


SETTINGS = tuple(field.name for field in fields(AttentionConfig) if not field.name.endswith("_window"))
# These say where and how fast things run. Beyond rounding, they do not change a result.
PLACEMENT_SETTINGS = ("max_cached_block", "pin_memory", "fattn", "graphs", "onednn")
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


def registered_name(given: object, registry: Mapping[str, type], register: Callable[[str, Any], None]) -> str:
    """Of a user's class. It is registered if need be, under a name that no other class has."""
    name = next((name for name, known in registry.items() if known is given), getattr(given, "__name__", "?"))
    while registry.get(name, given) is not given:
        name += "_"
    register(name, given)
    return name


def max_kv_heads(head_dim: int) -> int:
    return min(max(_KEY_BYTES // (head_dim + 2), 1), MAX_HEADS)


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
    if given.get("memory", "auto") in _STORING and not asked.keys() & {"reread", "search"}:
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
    is_only_viewed = given.get("memory", "auto") not in _STORING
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
    if given.get("memory", "auto") in _STORING:
        blocks = max(blocks * (3 if "search" in given else 1) // 4, 1)
    return size * min(blocks, max(_MAX_REREAD // size, 1))


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
