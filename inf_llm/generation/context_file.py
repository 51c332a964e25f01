"""A context as fields and tensors, and back."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import astuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..attention.kv_cache import KVCache
from ..attention.state import Stored
from ..attention.store import Store
from ..chat_format.messages import check_messages
from ..hf.patching.runner import Runner
from ..rows.body import OpenPiece
from ..rows.context_manager import ContextManager, View
from ..rows.memory import require_room_for
from ..rows.reading import Tokens
from ..rows.ways.retrieve import Retrieve
from ..search.heads import BLOCK_SIZE, HeadKeys, check_heads
from ..search.index import TextIndex
from ..search.selection import Source
from ..settings.checks import require_count
from ..settings.config import AttentionConfig
from ..storage.json_files import Json
from ..storage.tensor_file import Contents, from_text, nest, to_text, unnest
from .context import Context
from .running_batch import check_ids

Tensors = Mapping[str, Tensor]

# The settings that give stored keys their meaning. The others may change between saving and loading.
_BINDING = "type lookup n_init n_local block_size topk repr_topk base distance_scale block_dtype".split()
_BINDING += ["reread", "memory", "yarn"]


class OtherSettingsError(ValueError):
    """The stored cache does not suit the model as it is set up now; its tokens would have to be read again."""


class ExpandedLatentsError(OtherSettingsError):
    """Version 1 stored a model with latent attention as each head's keys and values."""


def export_context(context: Context) -> Contents:
    """Where tokens look for themselves, a tail or a view is left out: it is short, and is read again when needed."""
    history = context.history
    tensors = {"ids": torch.tensor(context.tokens, dtype=torch.int32)}
    if context.messages:
        tensors["messages"] = from_text(json.dumps(context.messages))
    if context.logits is not None:
        tensors["logits"] = context.logits
    layers, body = _export_cache(history.body)
    fields: dict[str, object] = {"settings": _settings(history.store), "layers": layers}
    fields["exact_up_to"] = history.body.exact_until
    tensors |= nest("layers", body)
    if piece := history.body.piece:
        layers, own = _export_cache(piece.reader)
        tensors |= nest("piece", own)
        fields["piece"] = {"layers": layers, "start": piece.start, "preface": piece.preface}
    if history.ids:
        keys = history.index.keys
        tensors |= nest("index", keys.export())
        fields["search"] = {
            "heads": keys.heads,
            "blocks": history.index.num_blocks,
            "asked": history.asked,
            "instructions_cut": history.instructions_cut,
            "sources": [astuple(source) for source in history.sources],
        }
    if (view := history.view) and not history.store.config.looks_per_token:
        layers, own = _export_cache(view.cache)
        tensors |= nest("view", own)
        fields["view"] = {
            "layers": layers,
            "until": view.until,
            "blocks": view.cache.borrowed,
            "seen": _pairs(view.seen),
            "pinned": _pairs(view.pinned),
            "queries": list(map(_pairs, view.queries)),
        }
    return fields, tensors


def restore_context(runner: Runner, fields: Json, tensors: Tensors) -> Context:
    history = runner.new_row()
    ids = check_ids(tensors["ids"].tolist(), runner.vocab_size)
    if not ids and not fields["layers"]:
        return Context(history)
    # One token through the model makes each layer's pool, on that layer's device.
    trial = runner.read(history.body.fork(), [0])
    if any(layer.is_latent and f"layers.{i}.values" in tensors for i, layer in enumerate(runner.layers)):
        raise ExpandedLatentsError("it was saved with its latents expanded")
    _require_same_settings(fields, history.store)
    require_room_for(history.store, history.ways, [range(len(ids))])
    if "transcript" in fields:
        fields, tensors = _from_version_2(fields, tensors, history.store.config)

    _restore_history(history, runner, ids, (fields, tensors))
    context = Context(history, ids, _restored_logits(tensors, trial))
    if "messages" in tensors:
        context.messages = check_messages(json.loads(to_text(tensors["messages"])))
    return context


def _restore_history(history: ContextManager, runner: Runner, ids: Sequence[int], stored: tuple[Json, Tensors]) -> None:
    fields, tensors = stored
    _restore_cache(history.body, fields["layers"], unnest("layers", tensors))
    if history.ids:
        history.add_prompt(Tokens(ids, range(len(ids))))
    history.choose_way(len(ids))
    if history.ids and "search" in fields:
        _restore_search(history, runner, fields["search"], unnest("index", tensors))
    if not history.body.num_tokens <= history.num_tokens == len(ids):
        raise ValueError(f"a layer holds {history.body.num_tokens} tokens, not {len(ids)}")
    config = history.store.config
    was_exact_up_to = fields.get("exact_up_to", config.budget + config.block_size)
    require_count("the length up to which it is exact", was_exact_up_to, 0)
    history.body.exact_until = was_exact_up_to
    if "piece" in fields:
        _restore_piece(history, fields["piece"], unnest("piece", tensors))
    if history.ids and was_exact_up_to < len(ids) and config.fits(len(ids)):  # What it approximated is read again.
        history.body.keep_exact(config.exact_up_to)
    elif "view" in fields and not config.looks_per_token:
        _restore_view(history, fields["view"], unnest("view", tensors))


def _restored_logits(tensors: Tensors, like: Tensor) -> Tensor | None:
    if "logits" not in tensors:
        return None
    if (tensors["logits"].shape, tensors["logits"].dtype) != (like.shape, like.dtype):
        raise ValueError("its logits do not fit the model")
    return tensors["logits"].to(like.device)


def _export_cache(cache: KVCache) -> tuple[list[dict[str, int]], dict[str, Tensor]]:
    layers: Sequence[Stored] = cache.export() if cache.num_tokens else ()
    tensors = {name: x for i, (own, _) in enumerate(layers) for name, x in nest(str(i), own).items()}
    return [numbers for _, numbers in layers], tensors


def _restore_cache(cache: KVCache, numbers: Sequence[dict[str, int]], tensors: Tensors) -> None:
    layers = [(unnest(str(i), tensors), own) for i, own in enumerate(numbers)]
    if not layers:
        return
    for state in cache.states:
        state.restore(layers)
    if len({state.num_tokens for state in cache.states}) > 1:
        raise ValueError("its layers hold different numbers of tokens")


def _restore_search(history: ContextManager, runner: Runner, fields: Json, tensors: Tensors) -> None:
    """The words are indexed now, once, for all that go on from this context."""
    assert history.ids
    assert runner.finder
    blocks = fields["blocks"]
    layers = history.store.layout.layers
    ids = history.ids.all()
    require_count("the number of its blocks", blocks, 0)
    _ranges([(0, blocks * BLOCK_SIZE), (0, fields["asked"]), *(source[:2] for source in fields["sources"])], history)
    history.asked = fields["asked"]
    history.instructions_cut = fields.get("instructions_cut") is True
    history.found = tuple(Source(start, end, float(score)) for start, end, score in fields["sources"])
    has_heads = fields["heads"] and not history.way.stores_text  # An earlier release had them there too.
    keys = HeadKeys.empty(check_heads(fields["heads"], layers), layers) if has_heads else HeadKeys()
    if tensors and has_heads and history.way.config.memory == "index":
        stored_blocks = min(tensors["scales"].shape[-1] // BLOCK_SIZE, blocks)
        keys = keys.restored(tensors["keys"], tensors["scales"], stored_blocks * BLOCK_SIZE, layers)
    texts = [runner.finder.spell(ids, start, start + BLOCK_SIZE) for start in range(0, blocks * BLOCK_SIZE, BLOCK_SIZE)]
    history.index = TextIndex(keys=keys).with_blocks(texts)


def _restore_piece(history: ContextManager, fields: Json, tensors: Tensors) -> None:
    reader = KVCache(history.store, is_scratch=True)
    _restore_cache(reader, fields["layers"], tensors)
    require_count("the start of its last piece", fields["start"], 0)
    require_count("the preface of its last piece", fields["preface"], 0)
    if fields["start"] + reader.num_tokens - fields["preface"] != history.body.num_tokens:
        raise ValueError("its last piece does not fit its tokens")
    history.body.piece = OpenPiece(fields["start"], fields["preface"], reader)


def _restore_view(history: ContextManager, fields: Json, tensors: Tensors) -> None:
    config = history.store.config
    cache = KVCache(history.store)
    seen = _ranges(fields["seen"], history)
    pinned = _ranges(fields["pinned"], history)
    if not isinstance(history.way, Retrieve):
        raise ValueError("it has a view, though its row is too short for one")
    blocks = fields.get("blocks", history.way.most_blocks)
    require_count("the number of blocks beside its view", blocks, 0)
    if blocks:
        if pinned[-1].start > history.body.num_tokens or blocks > history.way.most_blocks:
            raise ValueError("its view does not fit its tokens")
        cache.borrow_blocks(history.body, pinned[-1].start, blocks)
    _restore_cache(cache, fields["layers"], tensors)
    require_count("the end of its view", fields["until"], history.num_tokens)
    if not cache.num_tokens or not config.fits(cache.num_tokens + fields["until"] - history.num_tokens):
        raise ValueError("its view does not fit the budget")
    history.view = View(cache, fields["until"], seen, pinned, [_ranges(each, history) for each in fields["queries"]])


def _from_version_2(fields: Json, tensors: Tensors, config: AttentionConfig) -> tuple[Json, Tensors]:
    """Its passages lay among its pages. They are left out, and its next token gets a view."""
    transcript = fields["transcript"]
    length = len(tensors["ids"])
    search = {"heads": transcript["heads"], "blocks": 0, "asked": length, "sources": transcript["sources"]}
    kept = {name: x for name, x in tensors.items() if not name.startswith("index.")}
    layers = fields["layers"]
    if any("cut" in numbers for numbers in layers):  # Then its last lookup chose fewer blocks than a body's does.
        kept = {name: x for name, x in kept.items() if ".passage_" not in name and not name.endswith(".blocks")}
        layers = [numbers | {"expires": 0} if "expires" in numbers else numbers for numbers in layers]
    if "index.keys" in tensors:  # They began after the sinks.
        tokens = (config.n_init + tensors["index.scales"].shape[-1]) // BLOCK_SIZE * BLOCK_SIZE
        kept["index.keys"] = pad(tensors["index.keys"], (0, 0, config.n_init, 0))[:, :tokens]
        kept["index.scales"] = pad(tensors["index.scales"], (config.n_init, 0))[:, :tokens]
        search["blocks"] = tokens // BLOCK_SIZE
    return {"layers": layers, "search": search}, kept


def _require_same_settings(fields: Json, store: Store) -> None:
    current = _settings(store)
    stored = {"memory": "full", "yarn": None, **fields["settings"]}
    if {stored["memory"], current["memory"]} <= {"auto", "full"}:  # What the one lacks, it reads again.
        stored["memory"] = current["memory"]
    # Only a stored view depends on how much is read again.
    if store.config.looks_per_token or ("view" not in fields and (current["reread"] or not stored.get("reread"))):
        stored["reread"] = current["reread"]
    if differences := [f"{name}={stored[name]}" for name in current if stored[name] != current[name]]:
        raise OtherSettingsError(f"it was saved with {', '.join(differences)}")


def _pairs(ranges: Sequence[range]) -> list[tuple[int, int]]:
    return [(tokens.start, tokens.stop) for tokens in ranges]


def _ranges(pairs: Sequence[Sequence[int]], history: ContextManager) -> list[range]:
    ranges = [range(start, stop) for start, stop in pairs]
    if not all(0 <= tokens.start <= tokens.stop <= history.num_tokens for tokens in ranges):
        raise ValueError("it names places outside its tokens")
    return ranges


def _settings(store: Store) -> dict[str, object]:
    return {name: getattr(store.config, name) for name in _BINDING} | {"dtype": str(store.layout.dtype)}
