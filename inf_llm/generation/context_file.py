"""A context as fields and tensors, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..attention.batch import Batch
from ..attention.steps import plan_prompt
from ..hf.runner import Runner
from ..storage.tensor_file import Contents, nest, unnest
from .context import Context
from .running_batch import check_ids

# The settings that give stored keys their meaning. The others may change between saving and loading.
_BINDING = "type lookup n_init n_local block_size topk repr_topk base distance_scale block_dtype".split()


class OtherSettingsError(ValueError):
    """The stored cache does not suit the model as it is set up now; its tokens would have to be read again."""


def export_context(context: Context) -> Contents:
    config, managers = context.cache.store.config, context.cache.managers.values()
    tensors, layers = {"ids": torch.tensor(context.ids, dtype=torch.int32)}, []
    if context.logits is not None:
        tensors["logits"] = context.logits
    for layer, manager in enumerate(managers if context.ids else ()):
        own, numbers = manager.export()
        tensors |= nest(f"layers.{layer}", own)
        layers.append(numbers)
    dtype = next((str(manager.pool.dtype) for manager in managers), None)
    return {
        "settings": {name: getattr(config, name) for name in _BINDING} | {"dtype": dtype},
        "layers": layers,
    }, tensors


def restore_context(runner: Runner, fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Context:
    row, ids = runner.new_row(), check_ids(tensors["ids"].tolist(), runner.vocab_size)
    if not ids and not fields["layers"]:
        return Context(row)
    # One token through the model makes each layer's pool, on that layer's device.
    trial = runner.logits(Batch(row.store, [row], [plan_prompt(1, runner.config)]), [[0]], [1])
    row.truncate(0)
    current = {name: getattr(runner.config, name) for name in _BINDING} | {"dtype": str(row.managers[0].pool.dtype)}
    if differences := [
        f"{name}={fields['settings'][name]}" for name in current if fields["settings"][name] != current[name]
    ]:
        raise OtherSettingsError(f"it was saved with {', '.join(differences)}")
    runner.require_room(row.store, [len(ids)])
    for layer, manager in row.managers.items():
        manager.restore(unnest(f"layers.{layer}", tensors), fields["layers"][layer])
        if manager.num_tokens != len(ids):
            raise ValueError(f"layer {layer} holds {manager.num_tokens} tokens, not {len(ids)}")
    logits = tensors.get("logits")
    if logits is not None and (logits.shape, logits.dtype) != (trial.shape[1:], trial.dtype):
        raise ValueError("its logits do not fit the model")
    return Context(row, tuple(ids), logits)
