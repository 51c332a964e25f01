"""patch_hf, and the other public functions of a patched model."""

from __future__ import annotations

import copy
import logging
from collections.abc import Sequence
from typing import TypeVar

from torch import nn
from transformers import PreTrainedTokenizerBase

from ..attention.store import Store
from ..cache.footprint import MemoryEstimate, is_offloaded, may_overflow
from ..display.progress import Progress, ProgressBar
from ..lookup.user import register_lookup
from ..pieces.store import PieceStore
from ..rows.memory import footprint_of
from ..rows.ways.ladder import ways_for
from ..run_config import load_run_config
from ..search.user import register_search
from ..settings.checks import check_settings, registered_name, require_count
from ..settings.config import USER_LOOKUPS, USER_SEARCHES, AttentionConfig, Settings
from ..storage.files import StrPath
from .heads.finder import ModelFinder
from .model.anatomy import input_device
from .patching.length_warning import hush_length_warning
from .patching.patch import Patch, find_patch

logger = logging.getLogger("inf_llm")
Model = TypeVar("Model", bound=nn.Module)

_TIER_SETTINGS = ("max_cached_block", "pin_memory")
_PIECE_SETTINGS = ("piece_size", "piece_lead")
_BLOCK_SETTINGS = ("offload", "offload_dir", "index_bits", "shortlist", "bulk_probes", "lookup_interval")


def patch_hf(
    model: Model,
    attn_type: str = "inf-llm",
    attn_kwargs: Settings | None = None,
    base: float | None = None,
    distance_scale: float | None = None,
    *,
    config: StrPath | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    progress: Progress | bool = False,
    pieces: PieceStore | None = None,
    **settings: object,
) -> Model:
    """Give `model` attention over sinks, a local window and retrieved blocks. Works in place, and returns it.

    Settings (docs/settings.md) default to values that fit the model's trained window. They win over those of
    `config`, a YAML file or a shipped name. `tokenizer` helps to find passages; by default the model's own is loaded
    when it is first needed. `progress` shows a bar during a long prompt, or is called with (tokens read, tokens in
    all). With a store of `pieces`, text that comes again is not read again. A second call replaces the first. After an
    error the model is as it was.
    """
    given = {"base": base, "distance_scale": distance_scale, **(attn_kwargs or {}), **settings}
    given = _over_config(check_settings(_by_names(_with_type(given, attn_type))), config)
    if not (isinstance(progress, bool) or callable(progress)):
        raise ValueError(f"progress must be true, false or a function, not {progress!r}")
    if tokenizer is not None and not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise ValueError(f"tokenizer must be a transformers tokenizer, not a {type(tokenizer).__name__}")
    if not isinstance(pieces, PieceStore | None):
        raise ValueError(f"pieces must be an inf_llm.PieceStore, not {pieces!r}")
    previous = find_patch(model)
    if previous:
        previous.remove()
    try:
        patch = Patch(model, given)
    except BaseException:
        if previous:
            previous.install()
        raise
    _unshare_configs(model)
    patch.finder = ModelFinder(model, tokenizer)
    patch.pieces = pieces
    patch.progress = ProgressBar(delay=0, transient=True, pieces=pieces) if progress is True else progress or None
    patch.install()
    hush_length_warning(patch, tokenizer)
    _report_idle_settings(given, patch)
    return model


def unpatch_hf(model: Model) -> Model:
    """Restore the stock attention, if the model is patched. Works in place, and returns it."""
    if patch := find_patch(model):
        patch.remove()
    return model


def patch_settings(model: nn.Module) -> AttentionConfig | None:
    """The settings in force, defaults included; None if the model is not patched."""
    patch = find_patch(model)
    return patch.config if patch else None


def estimate_memory(model: nn.Module, tokens: int, batch_size: int = 1) -> MemoryEstimate:
    """The size of a patched model's cache after `tokens` tokens in each row."""
    require_count("tokens", tokens, 0)
    require_count("batch_size", batch_size, 1)
    patch = find_patch(model)
    if patch is None:
        raise ValueError("the estimate depends on the settings; call patch_hf(model) first")
    store = Store(patch.layout(), patch.config)
    return MemoryEstimate.of(footprint_of(store, ways_for(store), [range(tokens)] * batch_size))


def _with_type(given: Settings, attn_type: str) -> Settings:
    if attn_type in ("inf-llm", "inf_llm"):  # Only a default, which a config may replace.
        return given
    if given.get("type", attn_type) != attn_type:
        raise ValueError(f"attn_type={attn_type!r} contradicts type={given['type']!r}")
    return {**given, "type": attn_type}


def _by_names(given: Settings) -> Settings:
    """A lookup or a search may be given as a class."""
    named = dict(given)
    if not isinstance(given.get("lookup"), str | None):
        named["lookup"] = registered_name(given["lookup"], USER_LOOKUPS, register_lookup)
    if not isinstance(given.get("search"), str | None):
        named["search"] = registered_name(given["search"], USER_SEARCHES, register_search)
    return named


def _over_config(given: Settings, config: StrPath | None) -> dict[str, object]:
    if config is None:
        return dict(given)
    run = load_run_config(str(config))
    if run.max_len is not None:
        logger.warning("max_len and truncation have no effect in patch_hf: only the commands cut prompts")
    replaced = ("n_local", "topk", "reread", "shortlist", *_PIECE_SETTINGS) if "budget" in given else ()
    return {name: value for name, value in run.settings.items() if name not in replaced} | dict(given)


def _unshare_configs(model: nn.Module) -> None:
    """Models built from one config object share it, and with it their attention implementation."""
    memo: dict[int, object] = {}
    for module in model.modules():
        if "config" in vars(module):
            vars(module)["config"] = copy.deepcopy(module.config, memo)


def _report_idle_settings(given: Settings, patch: Patch) -> None:
    config = patch.config
    device = input_device(patch.decoder)
    has_device_cache = is_offloaded(config, device) or may_overflow(config, device)
    reads_pieces = Store(patch.layout(), config).reads_pieces
    # Of two reasons for one setting, the later is given.
    rules: list[tuple[bool, Sequence[str], str]] = [
        (device.type != "cuda", ["graphs"], "the model is not on a CUDA device"),
        (not has_device_cache, _TIER_SETTINGS, "blocks are not offloaded, so there is no device cache"),
        (config.uses_far_keys, ["fattn"], "the Triton kernels do not serve the paper's attention"),
        (bool(given.get("reread")) and not config.reread, ["reread"], "only the mass lookup reads passages again"),
        (config.memory != "auto", ["memory_limit"], f"memory={config.memory} holds at any length"),
        (config.memory in ("index", "skim"), _BLOCK_SETTINGS, f"memory={config.memory} retrieves no blocks"),
        (config.lookup != "mass", ["index_bits", "shortlist"], "only lookup=mass measures blocks' keys"),
        (config.looks_per_token, ["bulk_probes", "lookup_interval"], "with this lookup each token looks for itself"),
        (not reads_pieces, ["pieces", *_PIECE_SETTINGS], "this model or method does not read in pieces"),
        (config.lookup != "paper", ["repr_topk"], "only lookup=paper summarises blocks"),
        (config.type != "inf-llm", ["topk", "lookup", "repr_topk"], f"{config.type} retrieves no blocks"),
    ]
    reasons = {name: reason for applies, names, reason in rules if applies for name in names}
    for name in sorted({*given, *(["pieces"] if patch.pieces else [])} & reasons.keys()):
        logger.warning("%s has no effect: %s", name, reasons[name])
