"""Puts a PEFT adapter on its base."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import cached_file

from ...hf.model.anatomy import vocabulary_size
from ...system.extras import require
from .checkpoint import ADAPTER_WEIGHTS, Checkpoint

_WRAPPERS = ("", ".base_layer", ".token_adapter.base_layer")  # What peft puts into the name of a whole matrix.


@contextmanager
def base_alone(checkpoint: Checkpoint) -> Iterator[str]:
    """Where to load it from. transformers would add an adapter that lies beside it, and then check only that."""
    if checkpoint.adapter != checkpoint.base:
        yield checkpoint.base
        return
    with tempfile.TemporaryDirectory() as folder:
        for path in checkpoint.weight_files()[0].parent.iterdir():
            if not path.name.startswith("adapter_"):
                Path(folder, path.name).symlink_to(path.absolute())
        yield folder


def adapted(model: PreTrainedModel, adapter: str, will_be_rounded: bool) -> PreTrainedModel:
    """The adapter is merged where that gives peft's result. Otherwise peft's own layers stay in the model."""
    peft = require("peft", "adapters")
    config = peft.PeftConfig.from_pretrained(adapter)
    if config.is_prompt_learning:
        raise ValueError(f"{adapter} adds tokens of its own, as prompt tuning does, which the commands do not support")
    if config.peft_type in ("XLORA", "POLY") or getattr(config, "alora_invocation_tokens", None):
        raise ValueError(f"{adapter} is switched anew for each prompt, as aLoRA is, which the commands do not support")
    _make_room_for_its_tokens(model, cached_file(adapter, ADAPTER_WEIGHTS))
    keeps_a_small_change = (model.dtype == torch.float32 or will_be_rounded) and not hasattr(model, "hf_quantizer")
    is_a_sum = config.peft_type == "LORA" and not config.lora_bias and not config.layer_replication
    ends = _vocabulary_layers(model)
    try:
        wrapped = peft.PeftModel(model, config).eval()
        found = wrapped.load_adapter(adapter, "default", torch_device="cpu")
        if wrong := found.missing_keys or [key for key in found.unexpected_keys if not _is_a_spare_copy(key)]:
            raise ValueError(f"it {'lacks' if found.missing_keys else 'has no place for'} {wrong[0]}")
        # A change to one of two tied matrices would reach the other too.
        can_merge = is_a_sum and keeps_a_small_change and _vocabulary_layers(model) == ends
        return (wrapped.merge_and_unload() if can_merge else wrapped.get_base_model()).requires_grad_(False).eval()
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"the adapter {adapter} does not fit its base: {error!s:.400}") from error


def _is_a_spare_copy(key: str) -> bool:
    """With a resized vocabulary, peft saves some weights under two names, and loads them by one."""
    return key.endswith((".modules_to_save.weight", ".original_module.weight", ".trainable_tokens_delta"))


def _vocabulary_layers(model: PreTrainedModel) -> tuple[nn.Module, nn.Module]:
    return model.get_input_embeddings(), model.get_output_embeddings()


def _make_room_for_its_tokens(model: PreTrainedModel, weights: str) -> None:
    names = [name for name, module in model.named_modules() if module in _vocabulary_layers(model)]
    endings = tuple(f"{name}{within}.weight" for name in names for within in _WRAPPERS)
    with safe_open(weights, "pt") as file:
        sizes = [file.get_slice(name).get_shape()[0] for name in file.keys() if name.endswith(endings)]  # noqa: SIM118
    if sizes and sizes[0] != vocabulary_size(model):
        model.resize_token_embeddings(sizes[0], mean_resizing=False)
