"""A context as fields and tensors, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..attention.store import Store
from ..hf.runner import Runner
from ..storage.tensor_file import Contents, nest, unnest
from .context import Context
from .running_batch import check_ids

# The settings that give stored keys their meaning. The others may change between saving and loading.
_BINDING = "type lookup n_init n_local block_size topk repr_topk base distance_scale block_dtype".split()


class OtherSettingsError(ValueError):
    """The stored cache does not suit the model as it is set up now; its tokens would have to be read again."""


def export_context(context: Context) -> Contents:
    store = context.cache.store
    tensors, layers = {"ids": torch.tensor(context.ids, dtype=torch.int32)}, []
    if context.logits is not None:
        tensors["logits"] = context.logits
    for layer, (own, numbers) in enumerate(context.cache.export() if context.ids else ()):
        tensors |= nest(f"layers.{layer}", own)
        layers.append(numbers)
    return {"settings": _settings(store), "layers": layers}, tensors


def restore_context(runner: Runner, fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Context:
    row, ids = runner.new_row(), check_ids(tensors["ids"].tolist(), runner.vocab_size)
    if not ids and not fields["layers"]:
        return Context(row)
    # One token through the model makes each layer's pool, on that layer's device.
    trial, current = runner.read(row.fork(), [0]), _settings(row.store)
    if differences := [
        f"{name}={fields['settings'][name]}" for name in current if fields["settings"][name] != current[name]
    ]:
        raise OtherSettingsError(f"it was saved with {', '.join(differences)}")
    row.store.require_room([len(ids)])
    layers = [(unnest(f"layers.{i}", tensors), numbers) for i, numbers in enumerate(fields["layers"])]
    for state in row.states:
        state.restore(layers)
        if state.num_tokens != len(ids):
            raise ValueError(f"a layer holds {state.num_tokens} tokens, not {len(ids)}")
    logits = tensors.get("logits")
    if logits is not None and (logits.shape, logits.dtype) != (trial.shape, trial.dtype):
        raise ValueError("its logits do not fit the model")
    return Context(row, tuple(ids), None if logits is None else logits.to(trial.device))


def _settings(store: Store) -> dict[str, object]:
    dtype = next((str(layer.dtype) for layer in store.pools[0].layers.values()), None)
    return {name: getattr(store.config, name) for name in _BINDING} | {"dtype": dtype}
