"""A context as fields and tensors, and back."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor

from ..attention.row_cache import RowCache
from ..attention.store import Store
from ..config import require_count
from ..hf.runner import Runner
from ..lookup.transcript import Transcript, index_block_size
from ..search.heads import HeadIndex, check_heads
from ..search.passages import Source
from ..storage.tensor_file import Contents, from_text, nest, to_text, unnest
from .context import Context
from .messages import check_messages
from .running_batch import check_ids

# The settings that give stored keys their meaning. The others may change between saving and loading.
_BINDING = "type lookup n_init n_local block_size topk repr_topk base distance_scale block_dtype".split()
_BINDING += ["reread", "memory"]


class OtherSettingsError(ValueError):
    """The stored cache does not suit the model as it is set up now; its tokens would have to be read again."""


class ExpandedLatentsError(OtherSettingsError):
    """Version 1 stored a model with latent attention as each head's keys and values."""


def export_context(context: Context) -> Contents:
    store = context.cache.store
    tensors, layers = {"ids": torch.tensor(context.ids, dtype=torch.int32)}, []
    if context.messages:
        tensors["messages"] = from_text(json.dumps(context.messages))
    if context.logits is not None:
        tensors["logits"] = context.logits
    for layer, (own, numbers) in enumerate(context.cache.export() if context.ids else ()):
        tensors |= nest(f"layers.{layer}", own)
        layers.append(numbers)
    fields: dict[str, object] = {"settings": _settings(store), "layers": layers}
    if transcript := context.cache.transcript:
        index, question = transcript.index, transcript.question
        tensors |= nest("index", index.export() if index and index.parts else {})
        fields["transcript"] = {
            "heads": index and index.heads,
            "blocks": transcript.blocks,
            "due": transcript.due,
            "question": [question.start, question.stop],
            "sources": [astuple(source) for source in transcript.sources],
        }
    return fields, tensors


def restore_context(runner: Runner, fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Context:
    row, ids = runner.new_row(), check_ids(tensors["ids"].tolist(), runner.vocab_size)
    if "transcript" not in fields:
        row.transcript = None
    if not ids and not fields["layers"]:
        return Context(row)
    # One token through the model makes each layer's pool, on that layer's device.
    trial, current = runner.read(row.fork(), [0]), _settings(row.store)
    # Without a transcript, the context goes on as if reread were 0.
    stored = {"memory": "full", **fields["settings"]} | (
        {} if "transcript" in fields else {"reread": current["reread"]}
    )
    if any(layer.is_latent and f"layers.{i}.values" in tensors for i, layer in enumerate(runner.layers)):
        raise ExpandedLatentsError("it was saved with its latents expanded")
    if differences := [f"{name}={stored[name]}" for name in current if stored[name] != current[name]]:
        raise OtherSettingsError(f"it was saved with {', '.join(differences)}")
    row.store.require_room([len(ids)])
    layers = [(unnest(f"layers.{i}", tensors), numbers) for i, numbers in enumerate(fields["layers"])]
    for state in row.states:
        state.restore(layers)
        if state.num_tokens != len(ids):
            raise ValueError(f"a layer holds {state.num_tokens} tokens, not {len(ids)}")
    if row.transcript:
        _restore_transcript(row, row.transcript, ids, fields["transcript"], unnest("index", tensors))
    logits = tensors.get("logits")
    if logits is not None and (logits.shape, logits.dtype) != (trial.shape, trial.dtype):
        raise ValueError("its logits do not fit the model")
    context = Context(row, tuple(ids), None if logits is None else logits.to(trial.device))
    context.messages = check_messages(json.loads(to_text(tensors["messages"]))) if "messages" in tensors else ()
    return context


def _restore_transcript(
    row: RowCache, transcript: Transcript, ids: list[int], fields: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    config, layers = row.store.config, row.store.layout.layers
    transcript.extend(ids)
    transcript.blocks, transcript.due, transcript.question = fields["blocks"], fields["due"], range(*fields["question"])
    transcript.sources = tuple(Source(start, end, float(score)) for start, end, score in fields["sources"])
    edges = [*fields["question"], *(edge for source in transcript.sources for edge in (source.start, source.end))]
    for number in (*edges, transcript.blocks, transcript.due or 0):
        require_count("a place in its transcript", number, 0)
    # Blocks that are not yet in the index must still have their pages.
    is_whole = row.paged[row.store.main_kind].can_truncate(
        min(config.n_init + config.n_local + transcript.blocks * config.block_size, len(ids))
    )
    if max(edges) > len(ids) or transcript.blocks > config.blocks_at(len(ids)) or not is_whole:
        raise ValueError("its transcript does not fit its tokens")
    if transcript.blocks:
        heads = fields["heads"] and check_heads(fields["heads"], layers)
        index, size = HeadIndex.empty(heads, layers, index_block_size(config)), transcript.blocks * config.block_size
        transcript.index = index.restored(tensors["keys"], tensors["scales"], size, layers) if heads else index
    row.mark_indexed()


def _settings(store: Store) -> dict[str, object]:
    dtype = next((str(layer.dtype) for layer in store.pools[0].layers.values()), None)
    return {name: getattr(store.config, name) for name in _BINDING} | {"dtype": dtype}
