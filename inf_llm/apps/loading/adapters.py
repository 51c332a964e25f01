"""Merges a PEFT adapter into its base."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.utils import cached_file

from ...system.extras import require
from .checkpoint import ADAPTER_WEIGHTS, Checkpoint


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


def merged(model: PreTrainedModel, adapter: str) -> PreTrainedModel:
    peft = require("peft", "adapters")
    config = peft.PeftConfig.from_pretrained(adapter)
    if config.is_prompt_learning:
        raise ValueError(f"{adapter} adds tokens of its own, as prompt tuning does, which the commands do not support")
    _make_room_for_its_tokens(model, cached_file(adapter, ADAPTER_WEIGHTS))
    try:
        adapted = peft.PeftModel(model, config)
        found = adapted.load_adapter(adapter, "default", torch_device="cpu")
        if wrong := found.missing_keys or found.unexpected_keys:
            raise ValueError(f"it {'lacks' if found.missing_keys else 'has no place for'} {wrong[0]}")
        return adapted.merge_and_unload().eval()
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"the adapter {adapter} does not fit its base: {error!s:.400}") from error


def _make_room_for_its_tokens(model: PreTrainedModel, weights: str) -> None:
    embeddings = model.get_input_embeddings()
    own_name = next(name for name, module in model.named_modules() if module is embeddings)
    endings = f"{own_name}.weight", f"{own_name}.base_layer.weight"
    with safe_open(weights, "pt") as file:
        sizes = [file.get_slice(name).get_shape()[0] for name in file.keys() if name.endswith(endings)]  # noqa: SIM118
    if sizes and sizes[0] != embeddings.num_embeddings:
        model.resize_token_embeddings(sizes[0], mean_resizing=False)
