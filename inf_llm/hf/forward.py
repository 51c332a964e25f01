"""Serves a stock call of the decoder: reads the mask once, plans, runs chunk by chunk, and joins the outputs."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ..attention.batch import Batch
from ..attention.memory import require_room_for
from ..attention.row_cache import Store
from ..attention.steps import Step, count_tokens, fill_pass, plan_causal, plan_prompt, split_chunks
from .cache import adopt
from .columns import Columns
from .hooks import NAME, cache_keyword

CHUNK_SIZE = 2048  # Tokens of all rows in one forward pass, unless one step is more.


@dataclass
class Intent:
    """What the model around the decoder was asked for: a loss, or only the last `keep` positions (0 for all)."""

    has_labels: bool = False
    keep: int = 0


@dataclass
class Pass:
    """The Handler of one chunk. `wanted` picks positions of the flattened [B * L] output for the LM head."""

    batch: Batch
    width: int
    wanted: Tensor | None = None
    observe: Callable[[int, Tensor, Tensor], None] | None = None

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        if options.get("dropout") or options["is_causal"] is False:
            raise ValueError("inf_llm supports neither attention dropout nor is_causal=False")
        if q.shape[2] != self.width:
            raise ValueError("the model adds tokens of its own, as prompt tuning does; use model.generate with it")
        if self.observe:
            self.observe(layer, q, k)
        return self.batch.attend(layer, q, k, v)


def run_decoder(decoder: Any, forward: Callable[..., Any], store: Store, kwargs: dict[str, Any]) -> Any:
    intent: Intent = kwargs.pop(NAME, None) or Intent()
    input_name = "input_ids" if kwargs.get("input_ids") is not None else "inputs_embeds"
    inputs: Tensor | None = kwargs.pop(input_name, None)
    if inputs is None or not inputs.numel():
        raise ValueError("the input is empty; give input_ids or inputs_embeds with at least one token")
    if kwargs.get("output_attentions") or decoder.config.output_attentions:
        raise ValueError("inf_llm does not support output_attentions: fused attention has no weights to return")
    size, width = inputs.shape[:2]
    cache = _take_cache(decoder, kwargs)
    state = None if cache is None else adopt(cache, store, size)
    mask = _new_columns(kwargs.pop("attention_mask", None), state.columns if state else 0, inputs)
    _reject_packing(kwargs.pop("position_ids", None), mask)
    lengths = [width] * size if mask is None else mask.sum(1).tolist()
    if state:
        store = state.rows[0].store
        require_room_for(store, lengths, inputs.device, decoder.dtype)

    plans = [(plan_causal if intent.has_labels else plan_prompt)(length, store.config) for length in lengths]
    is_chunked = state is not None and width > 1 and size * max(lengths) > CHUNK_SIZE
    as_tuple = kwargs.pop("return_dict", decoder.config.return_dict) is False
    kwargs |= {cache_keyword(decoder): cache, "use_cache": cache is not None, "return_dict": True}

    def run(piece: Tensor, batch: Batch) -> Any:
        positions = torch.zeros(piece.shape[:2], dtype=torch.long, device=piece.device)
        return forward(**kwargs, **{input_name: piece, NAME: Pass(batch, piece.shape[1])}, position_ids=positions)

    if state:
        state.is_reading = True
    rows, workspace = (state.rows, state.workspace) if state else (None, None)
    is_left_padded = mask is None or min(lengths) == width or bool((mask[:, 1:] >= mask[:, :-1]).all())
    if is_left_padded and not is_chunked:
        output = run(inputs, Batch(store, rows, plans, workspace=workspace))
    else:
        layout = Columns(inputs, mask, intent.keep)
        upcoming = sum(lengths)
        for chunks in _passes(plans) if is_chunked else [dict(enumerate(plans))]:
            batch = Batch(store, rows and [rows[i] for i in chunks], list(chunks.values()))
            batch.upcoming = upcoming = upcoming - sum(batch.lengths)
            output = run(layout.take(list(chunks), batch.lengths), batch)
            layout.put(output)
        layout.finish(output)
    if state:
        state.is_reading = False
        state.columns += width
        state.unpadded_tail = state.unpadded_tail + width if min(lengths) == width else min(lengths) * is_left_padded
    return output.to_tuple() if as_tuple else output


def _passes(plans: Sequence[Sequence[Step]]) -> Iterator[dict[int, list[Step]]]:
    """The chunks of each forward pass, by row. Short rows share a pass, and a row that has ended is in no other."""
    unread = {i: deque(split_chunks(plan, CHUNK_SIZE)) for i, plan in enumerate(plans)}
    rows = sorted(unread, key=lambda i: count_tokens(plans[i]))
    while rows := [i for i in rows if unread[i]]:
        count = fill_pass((count_tokens(unread[i][0]) for i in rows), CHUNK_SIZE)
        yield {i: unread[i].popleft() for i in rows[:count]}


def _take_cache(decoder: Any, kwargs: dict[str, Any]) -> Any:
    given = [kwargs.pop(name, None) for name in ("cache", "past_key_values")]
    use_cache = kwargs.get("use_cache")
    if decoder.training and getattr(decoder, "gradient_checkpointing", False):
        return None  # A layer that runs twice would store its keys twice.
    if given != [None, None]:
        return given[0] if given[0] is not None else given[1]
    return DynamicCache() if (decoder.config.use_cache if use_cache is None else use_cache) else None


def _new_columns(mask: Any, past: int, inputs: Tensor) -> Tensor | None:
    if isinstance(mask, dict):  # A multimodal wrapper passes one for each layer type; ours are all the same.
        mask = next(iter(mask.values()))
    if mask is None:
        return None
    expected = (len(inputs), past + inputs.shape[1])
    if tuple(mask.shape) != expected:
        raise ValueError(f"attention_mask must be {expected}, for cached and new tokens, not {tuple(mask.shape)}")
    return mask[:, past:].to(inputs.device, torch.bool)


def _reject_packing(position_ids: Tensor | None, mask: Tensor | None) -> None:
    if position_ids is None or position_ids.shape[-1] == 1:
        return
    jumps = position_ids.diff() != 1
    if mask is not None:
        jumps = jumps.to(mask.device) & mask[:, 1:] & mask[:, :-1]
    if jumps.any():
        raise ValueError("inf_llm sets positions itself, so packed sequences and custom position_ids are not supported")
