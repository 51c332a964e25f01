"""The one way in which commands load a model. Whatever can be checked comes before the weights."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Collection, Mapping
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ...hf.api import patch_hf
from ...hf.model.anatomy import fit_settings, vocabulary_size
from ...hf.model.parallel import join_peers
from ...hf.patching.patch import find_patch
from ...hf.quantization import quantize_onto
from ...hf.text.chat_template import check_arguments
from ...hf.text.tokens import with_backend
from ...kernels.quantized import GROUP
from ...pieces.store import PieceStore
from ...run_config import RunConfig
from ...settings.config import PLACEMENT_SETTINGS, AttentionConfig
from ...storage.files import read_text
from ...system.machine import forget
from .adapters import adapted, base_alone
from .checkpoint import Checkpoint, located, require_tokenizer
from .placement import Placement

logger = logging.getLogger("inf_llm")


def resolve_settings(run: RunConfig) -> AttentionConfig:
    return fit_settings(_config_of(run), run.settings)


def resolve_placement(run: RunConfig) -> Placement:
    return Placement.of(run, _config_of(run), lambda: _stored_bytes(run))


def load_tokenizer(run: RunConfig) -> PreTrainedTokenizerBase:
    resolve_settings(run)
    name = located(run.tokenizer_path) if run.tokenizer_path else Checkpoint.at(run.path).tokenizer
    require_tokenizer(name)
    tokenizer = with_backend(AutoTokenizer.from_pretrained(name, trust_remote_code=run.trust_remote_code))
    if run.chat_template:
        tokenizer.chat_template = read_text(run.chat_template)
    check_arguments(tokenizer, run.chat_template_kwargs)
    return tokenizer


def load_configs(run: RunConfig) -> SimpleNamespace:
    """A model's `config` and `generation_config`, without its weights."""
    try:
        generation = GenerationConfig.from_pretrained(Checkpoint.at(run.path).base)
    except OSError:
        generation = None
    return SimpleNamespace(config=_config_of(run), generation_config=generation)


def load_model(
    run: RunConfig, tokenizer: PreTrainedTokenizerBase | None = None, pieces: PieceStore | None = None
) -> PreTrainedModel:
    model = load_stock_model(run)
    size = vocabulary_size(model)
    if tokenizer is not None and tokenizer.vocab_size > size:
        raise ValueError(f"the tokenizer has {tokenizer.vocab_size:,} tokens, and {run.path} knows only {size:,}")
    return patch_for(run, model, tokenizer, pieces)


def patch_for(
    run: RunConfig, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, pieces: PieceStore | None
) -> PreTrainedModel:
    """A store in memory is the commands' default, so one that the method cannot use calls for no warning."""
    patch_hf(model, tokenizer=tokenizer, pieces=pieces if pieces and pieces.folder else None, **run.settings)
    patch = find_patch(model)
    assert patch
    patch.pieces = pieces if pieces and pieces.shelf.limit else None
    return model


def load_stock_model(run: RunConfig) -> PreTrainedModel:
    placement = resolve_placement(run)
    if run.quantization and not placement.quantization:
        logger.warning(
            "the weights are not quantized, since they fit on %s, where floats are quicker", placement.device
        )
    try:
        if not placement.quantization:
            return _load(run, will_be_rounded=False, dtype=placement.dtype, **_spread(run, placement.device))
        model = _load(run, will_be_rounded=True, dtype="auto")  # It stays in its files until each matrix is read.
        dtype = model.dtype if placement.dtype == "auto" else getattr(torch, placement.dtype)
        return quantize_onto(model, placement.quantization, torch.device(placement.device), dtype, forget)
    except torch.OutOfMemoryError as error:
        remedy = "free some, or set model.quantization=int4 or model.device=cpu"
        raise MemoryError(f"{run.path} does not fit the GPU's free memory; {remedy}") from error


def _load(run: RunConfig, will_be_rounded: bool, **options: object) -> PreTrainedModel:
    checkpoint = Checkpoint.at(run.path)
    checkpoint.require_weights()
    with base_alone(checkpoint) as base:
        try:
            model, found = _model_class(_config_of(run)).from_pretrained(
                base,
                trust_remote_code=run.trust_remote_code,
                use_safetensors=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # So that we can name one.
                **options,
            )
        except ImportError as error:
            raise ModuleNotFoundError(f"{run.path} needs another package: {error}") from error
    _require_all_weights(model, found, checkpoint.base)
    model.config.name_or_path = checkpoint.adapter or checkpoint.base
    return adapted(model, checkpoint.adapter, will_be_rounded) if checkpoint.adapter else model


def _require_all_weights(model: PreTrainedModel, found: Mapping[str, Collection[Any]], name: str) -> None:
    """transformers would leave those that are missing or misshapen random, and drop those that it does not know."""
    strangers = sorted(found["unexpected_keys"])
    if missing := sorted(found["missing_keys"]):
        hint = f"; it has others that the model does not know, such as {strangers[0]}" if strangers else ""
        raise ValueError(f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}{hint}")
    if misshapen := sorted(found["mismatched_keys"]):
        key, stored, expected = misshapen[0]
        raise ValueError(f"{name} has {key} of the shape {[*stored]}, and its config.json calls for {[*expected]}")
    # Another head or tower does no harm, but a part of a layer that is left out does.
    stacks = tuple(f"{own}." for own, module in model.named_modules() if isinstance(module, torch.nn.ModuleList))
    if dropped := [key for key in strangers if key.startswith(stacks)]:
        raise ValueError(f"{name} has weights that its config.json has no place for, such as {dropped[0]}")


def _config_of(run: RunConfig) -> PreTrainedConfig:
    checkpoint = Checkpoint.at(run.path)
    checkpoint.require_config()
    return AutoConfig.from_pretrained(checkpoint.base, trust_remote_code=run.trust_remote_code)


def _model_class(config: PreTrainedConfig) -> type[AutoModelForCausalLM | AutoModelForImageTextToText]:
    is_wrapped = (
        type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    return AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM


def _spread(run: RunConfig, device: str) -> dict[str, object]:
    if run.tp_size > 1:
        from transformers.distributed import DistributedConfig

        join_peers(run.tp_size)
        return {"distributed_config": DistributedConfig(tp_size=run.tp_size)}
    return {} if device == "cpu" else {"device_map": device}


def without_weights(run: RunConfig) -> PreTrainedModel:
    """The model's modules on the meta device, before any quantization."""
    config = _config_of(run)
    dtype = config.dtype if run.dtype in (None, "auto") else run.dtype
    with torch.device("meta"):
        model: PreTrainedModel = _model_class(config).from_config(
            config, dtype=dtype, trust_remote_code=run.trust_remote_code
        )
    return model.eval()


def _stored_bytes(run: RunConfig) -> int:
    return sum(weight.nbytes for weight in without_weights(run).parameters())


def describe_run(run: RunConfig, tokenizer: PreTrainedTokenizerBase) -> dict[str, object]:
    """All but the weights that decides a run's replies. The batch size, the chunk size and the device do not."""
    settings = asdict(resolve_settings(run))
    placement = resolve_placement(run)
    return {
        "model": run.path,
        "tokenizer": run.tokenizer_path or run.path,
        "chat_template": tokenizer.chat_template,
        "chat_template_kwargs": dict(run.chat_template_kwargs),
        "dtype": placement.dtype,
        "quantization": placement.quantization and f"{placement.quantization} in groups of {GROUP}",
        "attention": {name: value for name, value in settings.items() if name not in PLACEMENT_SETTINGS},
        "plugin_code": run.plugin_digest,
        "max_len": run.max_len,
        "truncation": run.truncation,
    }


def describe_weights(run: RunConfig) -> dict[str, str]:
    """A checksum of their files; nothing if those have not been downloaded."""
    checksum = 0
    paths = Checkpoint.at(run.path).weight_files()
    for path in paths:
        with path.open("rb") as file:
            while piece := file.read(2**24):
                checksum = zlib.crc32(piece, checksum)
    return {"weights": f"{checksum:08x}"} if paths else {}
