"""patch_hf, and the other public functions of a patched model."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedTokenizerBase

from ..attention.store import Store
from ..cache.footprint import MemoryEstimate, is_offloaded, may_overflow
from ..config import AttentionConfig, check_settings, require_count
from ..display.progress import Progress, ProgressBar
from ..lookup.user import name_of
from ..run_config import load_run_config
from ..storage.files import StrPath
from .heads.finder import ModelFinder
from .model.anatomy import input_device, trained_window
from .patching.length_warning import hush_length_warning
from .patching.patch import Patch, find_patch

logger = logging.getLogger("inf_llm")
Model = TypeVar("Model", bound=nn.Module)

_TIER_SETTINGS = ("max_cached_block", "cache_strategy", "score_decay", "pin_memory")


def patch_hf(
    model: Model,
    attn_type: str = "inf-llm",
    attn_kwargs: Mapping[str, Any] | None = None,
    base: float | None = None,
    distance_scale: float | None = None,
    *,
    config: StrPath | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    progress: Progress | bool = False,
    **settings: Any,
) -> Model:
    """Give `model` attention over sinks, a local window and retrieved blocks. Works in place, and returns it.

    Settings (docs/settings.md) default to values that fit the model's trained window. They win over those of
    `config`, a YAML file or a shipped name. `tokenizer` helps to find passages; by default the model's own is loaded
    when it is first needed. `progress` shows a bar during a long prompt, or is called with (tokens read, tokens in
    all). A second call replaces the first. After an error the model is as it was.
    """
    given = {"type": attn_type, "base": base, "distance_scale": distance_scale, **(attn_kwargs or {}), **settings}
    if attn_type not in ("inf-llm", "inf_llm", given["type"]):
        raise ValueError(f"attn_type={attn_type!r} contradicts type={given['type']!r}")
    if attn_type in ("inf-llm", "inf_llm") and "type" not in {**(attn_kwargs or {}), **settings}:
        del given["type"]  # Only a default, which a config may replace.
    if not isinstance(given.get("lookup"), str | None):
        given["lookup"] = name_of(given["lookup"])
    if not (isinstance(progress, bool) or callable(progress)):
        raise ValueError(f"progress must be true, false or a function, not {progress!r}")
    given, stored = check_settings(given), dict(_settings_in(config))
    if "budget" in given:
        stored = {name: value for name, value in stored.items() if name not in ("n_local", "topk", "reread")}
    given = stored | given
    if tokenizer is not None and not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise ValueError(f"tokenizer must be a transformers tokenizer, not a {type(tokenizer).__name__}")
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
    patch.progress = ProgressBar(delay=0, transient=True) if progress is True else progress or None
    patch.install()
    hush_length_warning(patch, tokenizer)
    _report_idle_settings(given, patch)
    _report_unused_window(given, patch)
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
    return MemoryEstimate.of(Store(patch.layout(), patch.config).footprint([tokens] * batch_size))


def _unshare_configs(model: nn.Module) -> None:
    """Models built from one config object share it, and with it their attention implementation."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        if "config" in vars(module):
            vars(module)["config"] = copy.deepcopy(module.config, memo)


def _report_idle_settings(given: Mapping[str, Any], patch: Patch) -> None:
    config, device = patch.config, input_device(patch.decoder)
    reasons: dict[str, str] = {}
    if device.type != "cuda":
        reasons["graphs"] = "the model is not on a CUDA device"
    if not (is_offloaded(config, device) or may_overflow(config, device)):
        reasons |= dict.fromkeys(_TIER_SETTINGS, "blocks are not offloaded, so there is no device cache")
    if config.uses_far_keys:
        reasons["fattn"] = "the Triton kernels do not serve the paper's attention"
    if given.get("reread") and not config.reread:
        reasons["reread"] = "only the mass lookup reads passages again"
    if config.memory != "full":
        idle = "offload", "offload_dir", "index_bits", "bulk_probes", "lookup_interval"
        reasons |= dict.fromkeys(idle, f"memory={config.memory} retrieves no blocks")
    if config.lookup != "mass":
        reasons["index_bits"] = "only lookup=mass scans an index"
    if config.lookup != "paper":
        reasons["repr_topk"] = "only lookup=paper summarises blocks"
    if config.type != "inf-llm":
        reasons |= dict.fromkeys(("topk", "lookup", "repr_topk"), f"{config.type} retrieves no blocks")
    for name in sorted(given.keys() & reasons.keys()):
        logger.warning("%s has no effect: %s", name, reasons[name])


def _report_unused_window(given: Mapping[str, Any], patch: Patch) -> None:
    """Default sizes stop growing with the trained window, which a user of a long one would not expect."""
    window, budget = trained_window(patch.decoder.config), patch.config.budget
    if patch.config.type != "origin" and not given.keys() & {"budget", "n_local", "topk"} and window > 2 * budget:
        logger.warning(
            f"this model was trained on {window:,} tokens; patched, it is exact up to {budget:,} and approximated from "
            f"{budget + 1:,} on. patch_hf(model, budget=...) moves that limit"
        )


def _settings_in(config: StrPath | None) -> Mapping[str, Any]:
    if config is None:
        return {}
    run = load_run_config(str(config))
    if run.max_len is not None:
        logger.warning("max_len and truncation have no effect in patch_hf: only the commands cut prompts")
    return run.settings
