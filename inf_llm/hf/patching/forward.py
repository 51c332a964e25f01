"""Serves a stock call of the decoder: reads the mask once, runs the scheduler's passes, and joins the outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.utils import ModelOutput

from ...attention.plan import Plan, planned
from ...attention.scheduler import Chunk, Pass
from ...attention.store import Layout, Store
from ...display.progress import Progress
from ...kernels.inputs import Inputs
from ...pieces.store import PieceStore, Reuse
from ...rows.context_manager import ContextManager
from ...rows.driver import Backlog, Run, advance
from ...rows.finder import Finder
from ...rows.memory import require_room_for, require_room_to_grow
from ...rows.reading import Reading, Tokens
from ...rows.ways.ladder import new_row, ways_for
from ...settings.config import AttentionConfig
from ...system.override import Keywords
from ..model.hooks import NAME, cache_keyword
from . import generate
from .cache import CacheState, adopt
from .columns import Columns
from .graphs import Graphs
from .planned_call import EndOfPass, PlannedCall

MAX_PASS_TOKENS = 2048  # Of all rows, unless one step is more.


@dataclass
class OutputsWanted:
    """What the model around the decoder was asked for: a loss, or only the last `keep` positions (0 for all).

    It may have embedded its `ids` itself, as a multimodal wrapper does.
    """

    has_labels: bool = False
    keep: int = 0
    ids: Tensor | None = None


class Patched(Protocol):
    decoder: PreTrainedModel
    config: AttentionConfig
    finder: Finder | None
    progress: Progress | None
    pieces: PieceStore | None

    def reuse(self, pieces: PieceStore | None) -> Reuse | None: ...

    def layout(self) -> Layout: ...

    def store_for_decoding(self, layout: Layout, config: AttentionConfig) -> Store: ...


class DecoderCall:
    """Making it checks the call's keywords, and takes out those that we serve ourselves."""

    def __init__(self, patch: Patched, forward: Callable[..., ModelOutput], kwargs: Keywords) -> None:
        decoder, config = patch.decoder, patch.config
        self._patch = patch
        self._forward = forward
        self._kwargs = kwargs
        self._graphs = generate.graphs.get()
        self._pass_tokens = generate.pass_tokens.get() or MAX_PASS_TOKENS
        wanted: OutputsWanted = kwargs.pop(NAME, None) or OutputsWanted()
        self._input_name, self._inputs, self._ids = _take_inputs(kwargs, wanted)
        if kwargs.get("output_attentions") or decoder.config.output_attentions:
            raise ValueError("inf_llm does not support output_attentions: fused attention has no weights to return")
        width = self._inputs.shape[1]
        self._width = width
        self._keep = wanted.keep
        self._wants_all = not wanted.keep or _wants_inner_outputs(decoder, kwargs)
        self._as_tuple = kwargs.pop("return_dict", decoder.config.return_dict) is False

        # Logits that the caller will read must not depend on later tokens. One who brings a cache is reading a prompt.
        self._is_new = kwargs.get("cache") is None and kwargs.get("past_key_values") is None
        is_scored = wanted.has_labels or (self._is_new and not wanted.keep)
        self._causal = width if is_scored else max(wanted.keep - 1, 0)

        # No gradient would flow through a piece that is copied.
        self._reuse = None if torch.is_grad_enabled() else patch.reuse(patch.pieces)
        self._cache = _take_cache(decoder, kwargs)
        # A store that is not kept serves one pass, and holds one layer's keys at a time.
        self._is_kept = self._cache is not None or self._needs_several_passes()
        if self._ids is None and config.memory in ("index", "skim"):
            raise ValueError(f"memory={config.memory} reads tokens again, so it cannot take inputs_embeds")
        kwargs |= {cache_keyword(decoder): self._cache, "use_cache": self._cache is not None, "return_dict": True}

    def _needs_several_passes(self) -> bool:
        """Whether the rows' way would read some of their tokens twice. Under gradient checkpointing, none can."""
        config = self._patch.config
        storing = replace(config, memory="full") if config.memory == "auto" else config  # One pass stores nothing.
        ways = ways_for(Store(self._patch.layout(), storing))
        way = ways.at(self._width)
        if way.is_exact or not ways.with_ids:
            return False
        if not _runs_twice(self._patch.decoder):
            return self._causal < self._width or not way.stores_text
        if not way.stores_text:
            raise ValueError(f"past the budget, gradient checkpointing needs memory=full, not {config.memory}")
        return False

    def run(self) -> ModelOutput | tuple[object, ...]:
        width = self._width
        state = adopt(DynamicCache() if self._cache is None else self._cache, self._new_rows, len(self._inputs))
        store = state.rows[0].store
        store.require_made_by(id(self._patch.decoder), self._patch.config)
        mask = _new_columns(self._kwargs.pop("attention_mask", None), state.columns, self._inputs)
        _reject_packing(self._kwargs.pop("position_ids", None), mask)
        lengths = [width] * len(state.rows) if mask is None else mask.sum(1).tolist()
        if self._is_kept:
            self._require_room(state.rows, lengths)

        is_full = min(lengths) == width
        is_left_padded = mask is None or is_full or bool((mask[:, 1:] >= mask[:, :-1]).all())
        # A fork for each decoding step would cost more than the step.
        before = [row.fork() for row in state.rows] if width > 1 and self._cache is not None else None
        state.is_reading = True
        try:
            output = self._read(state, None if is_full else mask, lengths, is_left_padded)
        except BaseException:
            if before is not None:
                state.rows = before
                state.is_reading = False
            raise
        if self._is_new and self._causal == width:  # If decoding follows, this was a prompt after all.
            for row in state.rows:
                row.end_prompt()
        state.is_reading = False
        state.columns += width
        if is_full:
            state.unpadded_tail += width
        else:
            state.unpadded_tail = min(lengths) if is_left_padded else 0
        return output.to_tuple() if self._as_tuple else output

    def _require_room(self, rows: Sequence[ContextManager], lengths: Sequence[int]) -> None:
        store, ways = rows[0].store, rows[0].ways
        give_up = self._patch.pieces.room.give_up if self._patch.pieces else None
        if self._width == 1:
            require_room_to_grow(store, ways, [row.num_tokens + 1 for row in rows], give_up)
        else:
            unread = [range(row.num_tokens, row.num_tokens + n) for row, n in zip(rows, lengths, strict=True)]
            require_room_for(store, ways, unread, self._ids is not None, give_up)

    def _new_rows(self) -> list[ContextManager]:
        layout = self._patch.layout()
        config = self._patch.config
        if self._graphs and self._cache is not None:
            store = self._patch.store_for_decoding(layout, config)
        else:
            store = Store(layout, config, self._is_kept)
        return [new_row(store, can_read_again=self._is_kept) for _ in range(len(self._inputs))]

    def _read(self, state: CacheState, mask: Tensor | None, lengths: list[int], is_left_padded: bool) -> ModelOutput:
        if state.rows[0].store.layout.recurrent and torch.is_grad_enabled():
            # A second pass would change in place the states that the first one's gradients need.
            self._pass_tokens = self._inputs.shape[:2].numel()
        backlogs = [self._backlog(row, i, lengths[i], mask) for i, row in enumerate(state.rows)]
        is_large = self._is_kept and self._width > 1 and len(lengths) * max(lengths) > self._pass_tokens
        would_pad_a_state = bool(state.rows[0].store.layout.recurrent) and len({*lengths} - {0}) > 1
        # Looking at a row's first chunk may start its search, so that comes last.
        is_one_pass = not (is_large or would_pad_a_state) and all(map(_is_one_chunk, backlogs))
        if is_one_pass and is_left_padded and max(lengths) == self._width:
            work = _whole_pass(backlogs, state.rows)
            if self._graphs and self._graphs.can_serve(state.rows[0].store) and self._is_plain_step(lengths):
                return self._replay(self._graphs, work)
            with planned(work, Inputs(self._inputs.device)) as plan:
                return self._call(plan, self._inputs)
        if self._kwargs.get("per_layer_inputs") is not None:
            raise ValueError("per_layer_inputs cannot be cut into passes; give input_ids")

        columns = Columns(self._inputs, mask, backlogs, self._keep, self._patch.decoder.get_input_embeddings())

        def run(chosen: Sequence[Backlog], work: Pass) -> None:
            inputs = columns.take(chosen, work)
            with planned(work, Inputs(inputs.device)) as plan, suppress(EndOfPass):
                columns.put(self._call(plan, inputs))

        if is_one_pass:
            run(backlogs, _whole_pass(backlogs, state.rows))
        self._read_to_the_end(backlogs, run)
        return columns.finish()

    def _read_to_the_end(self, backlogs: Sequence[Backlog], run: Run) -> None:
        total = sum(backlog.total for backlog in backlogs)
        progress = self._patch.progress if total > MAX_PASS_TOKENS else None
        reported = 0
        while any(backlog.unread for backlog in backlogs):
            advance(backlogs, self._pass_tokens, run)
            done = sum(backlog.done for backlog in backlogs)
            if progress and done > reported:
                progress(done, total)
            reported = done

    def _backlog(self, row: ContextManager, number: int, length: int, mask: Tensor | None) -> Backlog:
        """A prompt, and then causal tokens. A store that is not kept serves one pass, so there it cannot be both."""
        causal = min(self._causal, length)
        if mask is not None and 0 < self._causal < self._width:
            causal = int(mask[number, -self._causal :].sum())
        if causal and not self._is_kept:
            causal = length
        prompt = length - causal

        ids: Sequence[int] | Tensor = range(length)
        if self._ids is not None:
            ids = self._ids[number] if mask is None or length == self._width else self._ids[number, mask[number]]
        chunk_size = self._pass_tokens if self._is_kept else length
        reading = Reading(self._patch.finder, chunk_size, self._reuse, self._wants_all)
        backlog = Backlog(row.num_tokens)
        if self._ids is None and row.ids:
            backlog.add(0, lambda _: row.forget_ids(reading))
        if prompt:
            backlog.add(
                prompt, lambda numbers: row.read_prompt(Tokens(ids[:prompt] if causal else ids, numbers), reading)
            )
        if causal:
            backlog.add(causal, lambda numbers: row.read_on(Tokens(ids[prompt:] if prompt else ids, numbers), reading))
        return backlog

    def _call(self, plan: Plan, inputs: Tensor) -> ModelOutput:
        return PlannedCall(plan).run(self._patch.decoder, self._forward, {**self._kwargs, self._input_name: inputs})

    def _is_plain_step(self, lengths: list[int]) -> bool:
        """Whether each row decodes a token, and nothing but that token goes in or its hidden state comes out."""
        if self._width != 1 or min(lengths) != 1 or self._cache is None or torch.is_grad_enabled():
            return False
        has_tensors = any(isinstance(x, Tensor) for name, x in self._kwargs.items() if name != "cache_position")
        return not (has_tensors or self._wants_all)

    def _replay(self, graphs: Graphs, work: Pass) -> ModelOutput:
        decoder = self._patch.decoder
        store = work.chunks[0].row.store
        rows = len(self._inputs)
        inputs = graphs.inputs(store, self._inputs.device, rows)

        def forward() -> ModelOutput:
            output = self._call(plan, piece)
            return type(output)(last_hidden_state=output.last_hidden_state)  # A recording must not keep the cache.

        # The searcher fills the same buffers, and it does so in this mode.
        with torch.inference_mode(), planned(work, inputs) as plan:
            padding = [self._inputs[:1]] * (inputs.rows(rows) - rows)
            piece = inputs.add(torch.cat([self._inputs, *padding]))
            output = graphs.run(store, inputs, "hidden states", forward)
            with torch.inference_mode(False):
                hidden = output.last_hidden_state[:rows].clone()
        return type(output)(last_hidden_state=hidden, **{cache_keyword(decoder): self._cache})


def _is_one_chunk(backlog: Backlog) -> bool:
    if not backlog.total:
        return True
    chunk = backlog.peek()
    return isinstance(chunk, Chunk) and not chunk.lead and len(chunk.given) == backlog.total


def _whole_pass(backlogs: Sequence[Backlog], rows: Sequence[ContextManager]) -> Pass:
    """Rows that are all padding take part too."""
    pairs = zip(backlogs, rows, strict=True)
    chunks = [backlog.take() if backlog.total else Chunk(row.cache, (), (), range(0)) for backlog, row in pairs]
    return Pass(chunks, horizon=max([backlog.horizon for backlog in backlogs]))


def _wants_inner_outputs(decoder: PreTrainedModel, kwargs: Keywords) -> bool:
    """Those are given for every position."""
    names = ("output_hidden_states", "output_router_logits")
    return any(kwargs.get(name) or getattr(decoder.config, name, False) for name in names)


def _take_inputs(kwargs: Keywords, wanted: OutputsWanted) -> tuple[str, Tensor, Tensor | None]:
    """Their keyword, the inputs, and their ids if those are known."""
    given = kwargs.pop("input_ids", None)
    embeddings = kwargs.pop("inputs_embeds", None)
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
