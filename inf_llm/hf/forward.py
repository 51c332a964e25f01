"""Serves a stock call of the decoder: reads the mask once, runs the scheduler's passes, and joins the outputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.utils import ModelOutput

from ..attention.plan import planned
from ..attention.row_cache import RowCache
from ..attention.scheduler import Pass, Reading, Tokens, next_pass, pass_of
from ..attention.store import Layout, Store
from ..config import AttentionConfig
from ..kernels.inputs import Inputs
from ..lookup.transcript import Finder
from .cache import adopt
from .columns import Columns
from .hooks import NAME, Keywords, cache_keyword
from .notices import Progress
from .planned_call import PlannedCall

MAX_PASS_TOKENS = 2048  # Of all rows, unless one step is more.


@dataclass
class OutputsWanted:
    """What the model around the decoder was asked for: a loss, or only the last `keep` positions (0 for all).

    It may have embedded its `ids` itself, as a multimodal wrapper does.
    """

    has_labels: bool = False
    keep: int = 0
    ids: Tensor | None = None


def run_decoder(
    decoder: PreTrainedModel,
    forward: Callable[..., ModelOutput],
    layout: Callable[[], Layout],
    config: AttentionConfig,
    finder: Finder | None,
    progress: Progress | None,
    kwargs: Keywords,
) -> ModelOutput | tuple[object, ...]:
    wanted: OutputsWanted = kwargs.pop(NAME, None) or OutputsWanted()
    input_name, inputs, ids = _take_inputs(kwargs, wanted)
    if kwargs.get("output_attentions") or decoder.config.output_attentions:
        raise ValueError("inf_llm does not support output_attentions: fused attention has no weights to return")
    size, width = inputs.shape[:2]
    is_new = kwargs.get("cache") is None and kwargs.get("past_key_values") is None
    # Logits that the caller will read must not depend on later tokens. One who brings a cache is reading a prompt.
    causal = width if wanted.has_labels or (is_new and not wanted.keep) else max(wanted.keep - 1, 0)
    cache = _take_cache(decoder, kwargs)
    may_reread = config.reread > 0 and width > config.budget and (causal < width or config.memory == "index")
    is_kept = cache is not None or (may_reread and not _runs_twice(decoder))

    def new_rows() -> list[RowCache]:
        store = Store(layout(), config, is_kept)
        return [RowCache(store) for _ in range(size)]

    state = adopt(DynamicCache() if cache is None else cache, new_rows, size)
    mask = _new_columns(kwargs.pop("attention_mask", None), state.columns, inputs)
    _reject_packing(kwargs.pop("position_ids", None), mask)
    lengths = [width] * size if mask is None else mask.sum(1).tolist()
    state.rows[0].store.require_made_by(id(decoder), config)
    if is_kept:
        state.rows[0].store.require_room(lengths)
    if ids is None:
        if config.memory == "index":
            raise ValueError("memory=index answers from tokens that it reads again, so it cannot take inputs_embeds")
        for row in state.rows:
            row.transcript = None

    is_chunked = is_kept and width > 1 and size * max(lengths) > MAX_PASS_TOKENS
    readings = [Reading(row, finder if is_kept else None) for row in state.rows]
    for i, (reading, length) in enumerate(zip(readings, lengths, strict=True)):
        own: Tokens = range(length) if ids is None else ids[i] if mask is None or length == width else ids[i, mask[i]]
        tail = min(causal, length) if mask is None or causal in (0, width) else int(mask[i, -causal:].sum())
        _give(reading, own, tail, MAX_PASS_TOKENS if is_chunked else width, is_kept)
    would_pad_a_state = bool(state.rows[0].store.layout.recurrent) and len({*lengths} - {0}) > 1
    is_chunked = is_chunked or would_pad_a_state or not all([reading.is_one_chunk for reading in readings])
    as_tuple = kwargs.pop("return_dict", decoder.config.return_dict) is False
    kwargs |= {cache_keyword(decoder): cache, "use_cache": cache is not None, "return_dict": True}

    def run(work: Pass, piece: Tensor) -> ModelOutput:
        with planned(work, Inputs(piece.device)) as plan:
            return PlannedCall(plan).run(decoder, forward, {**kwargs, input_name: piece})

    state.is_reading = True
    is_left_padded = mask is None or min(lengths) == width or bool((mask[:, 1:] >= mask[:, :-1]).all())
    if is_left_padded and not is_chunked and max(lengths) == width:
        output = run(pass_of(readings), inputs)
    elif kwargs.get("per_layer_inputs") is not None:
        raise ValueError("per_layer_inputs cannot be cut into passes; give input_ids")
    else:
        columns = Columns(inputs, mask, readings, wanted.keep, decoder.get_input_embeddings())
        while True:
            work = next_pass(readings, MAX_PASS_TOKENS) if is_chunked else pass_of(readings)
            columns.put(output := run(work, columns.take(work)))
            if progress and sum(lengths) > MAX_PASS_TOKENS and not all(chunk.ids for chunk in work.chunks):
                progress(sum(lengths) - work.upcoming, sum(lengths))
            if not work.upcoming:
                break
        columns.finish(output)
    for row in state.rows if is_new and causal == width else ():
        if row.transcript and config.blocks_at(row.num_tokens - 1) > config.topk:  # It may be a prompt after all.
            row.transcript.due = row.num_tokens
    state.is_reading = False
    state.columns += width
    state.unpadded_tail = state.unpadded_tail + width if min(lengths) == width else min(lengths) * is_left_padded
    return output.to_tuple() if as_tuple else output


def _take_inputs(kwargs: Keywords, wanted: OutputsWanted) -> tuple[str, Tensor, Tensor | None]:
    """Their keyword, the inputs, and their ids if those are known."""
    given, embeddings = kwargs.pop("input_ids", None), kwargs.pop("inputs_embeds", None)
    inputs, ids = (embeddings, wanted.ids) if given is None else (given, given)
    if inputs is None or not inputs.numel():
        raise ValueError("the input is empty; give input_ids or inputs_embeds with at least one token")
    if given is not None and embeddings is not None:
        raise ValueError("give input_ids or inputs_embeds, not both")
    if ids is None or ids.shape != inputs.shape[:2]:
        return "inputs_embeds", inputs, None
    if kwargs.pop("per_layer_inputs", None) is not None or given is not None:  # The decoder makes those from ids too.
        return "input_ids", ids, ids
    return "inputs_embeds", inputs, ids


def _give(reading: Reading, ids: Tokens, causal: int, chunk_size: int, is_kept: bool) -> None:
    """A prompt, and then `causal` tokens. A cache that is not kept serves one pass, so there it cannot be both."""
    prompt = len(ids) - causal if is_kept or not causal else 0
    if prompt:
        reading.add_prompt(ids[:prompt] if causal else ids, chunk_size)
    if prompt < len(ids):
        reading.add_causal(ids[prompt:], chunk_size)


def _runs_twice(decoder: PreTrainedModel) -> bool:
    """A layer that runs again for its gradients would store its keys twice."""
    return bool(decoder.training and getattr(decoder, "gradient_checkpointing", False))


def _take_cache(decoder: PreTrainedModel, kwargs: Keywords) -> DynamicCache | None:
    given = [kwargs.pop(name, None) for name in ("cache", "past_key_values")]
    use_cache = kwargs.get("use_cache")
    if _runs_twice(decoder):
        return None
    if given != [None, None]:
        return given[0] if given[0] is not None else given[1]
    return DynamicCache() if (decoder.config.use_cache if use_cache is None else use_cache) else None


def _new_columns(mask: Tensor | dict[str, Tensor] | None, past: int, inputs: Tensor) -> Tensor | None:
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
