"""Runs a model on rows that the caller owns, with no mask and no transformers cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...attention.kv_cache import KVCache
from ...attention.plan import planned
from ...attention.scheduler import Chunk, Pass
from ...attention.steps import prompt_steps
from ...attention.store import Layout, Store
from ...kernels.inputs import Inputs
from ...pieces.store import PieceStore
from ...rows.context_manager import ContextManager
from ...rows.ways.ladder import new_row
from ...settings.config import PLACEMENT_SETTINGS
from ..model.anatomy import fit_settings, input_device, vocabulary_size
from ..model.hooks import NAME
from .graphs import Graphs
from .patch import Patch, find_patch
from .planned_call import EndOfPass, PlannedCall


class Runner:
    """An unpatched model is patched for the length of each pass, with full attention.

    `settings` take the place of the model's own, for this runner only, which then never reads again. Where things
    are kept and run stays as it is. `stock_rope` sets aside the patch's `base` and `distance_scale`.
    """

    def __init__(
        self, model: PreTrainedModel, settings: Mapping[str, object] | None = None, stock_rope: bool = False
    ) -> None:
        installed = find_patch(model)
        self.model = model
        self._patch = installed or Patch(model, None if settings is None else {})
        self._is_borrowed = installed is None
        self.decoder = self._patch.decoder
        self.layers = self._patch.anatomy.layers
        self.config = self._patch.config
        if stock_rope:
            self.layers = self._patch.anatomy.stock_layers
        if settings is not None:
            placement = {name: getattr(self.config, name) for name in (*PLACEMENT_SETTINGS, "offload", "offload_dir")}
            self.config = fit_settings(self.decoder.config, {**placement, "reread": 0, **settings})
        self.finder = self._patch.finder
        self.keep_pieces_in(self._patch.pieces if settings is None else None)
        self.ranks = self._patch.anatomy.ranks
        self.device = input_device(self.decoder)
        self.vocab_size: int = vocabulary_size(self.decoder)

    def keep_pieces_in(self, pieces: PieceStore | None) -> None:
        """In place of the model's own store. The model must not change while this runner is in use."""
        self.reuse = self._patch.reuse(pieces)

    def new_store(self) -> Store:
        """Rows of one store can share a batch."""
        return Store(self._layout(), self.config)

    def patched_store(self) -> Store:
        """Under the model's settings, or if it is not patched under the defaults."""
        config = fit_settings(self.decoder.config, {}) if self._is_borrowed else self._patch.config
        return Store(self._layout(), config)

    def new_row(self) -> ContextManager:
        store = self._patch.store_for_decoding(self._layout(), self.config)
        return new_row(store, can_read_again=self.finder is not None)

    def _layout(self) -> Layout:
        return replace(self._patch.layout(), layers=self.layers)

    def read(self, row: KVCache, ids: Sequence[int]) -> Tensor:
        """Read a short prompt in one pass, and return the next token's logits."""
        chunk = Chunk(row, prompt_steps(len(ids), self.config), ids, range(0))
        return self.logits(Pass([chunk], horizon=len(ids)), [ids], [1])[0]

    def try_out(self, ids: Sequence[int]) -> Tensor:
        """As `read`, in a row of its own."""
        return self.read(KVCache(self.new_store()), ids)

    def logits(
        self, work: Pass, tokens: Sequence[Sequence[int]], keep: Sequence[int], graphs: Graphs | None = None
    ) -> Tensor:
        """Read each chunk's tokens. The LM head runs on the last `keep` of each -> fp32 [sum(keep), vocabulary].

        Give `graphs` only for a decoding step.
        """
        store = work.chunks[0].row.store
        graphs = graphs if graphs and graphs.can_serve(store) else None
        inputs = graphs.inputs(store, self.device, len(tokens)) if graphs else Inputs(self.device)
        with torch.inference_mode(), planned(work, inputs) as plan:
            ids = _ids(tokens, work, inputs)
            kept = enumerate([*keep] + [1] * (len(ids) - len(keep)), 1)
            wanted = inputs.add([row * work.width - back for row, count in kept for back in range(count, 0, -1)])
            call = PlannedCall(plan, wanted)
            if graphs is None:
                return self._run(ids, call)
            return graphs.run(store, inputs, "logits", lambda: self._run(ids, call))[: sum(keep)].clone()

    def write_keys(self, work: Pass) -> None:
        """For a packed pass, of which only the keys and values are wanted."""
        inputs = Inputs(self.device)
        with torch.inference_mode(), planned(work, inputs) as plan, suppress(EndOfPass):
            self._run(inputs.add([[token for chunk in work.chunks for token in chunk.lead]]), PlannedCall(plan))

    def observe(
        self,
        work: Pass,
        tokens: Sequence[Sequence[int]],
        last_layer: int | None,
        see: Callable[[int, Tensor, Tensor], None],
    ) -> None:
        """Show `see` each layer's un-rotated queries and keys, up to `last_layer`. With none, the rows can go on."""

        def see_and_stop(layer: int, q: Tensor, k: Tensor) -> None:
            see(layer, q, k)
            if layer == last_layer:
                raise EndOfPass

        inputs = Inputs(self.device)
        with torch.inference_mode(), planned(work, inputs) as plan, suppress(EndOfPass):
            self._run(_ids(tokens, work, inputs), PlannedCall(plan, inputs.add([0]), see_and_stop))

    def _run(self, ids: Tensor, call: PlannedCall) -> Tensor:
        if self._is_borrowed:
            self._patch.install()
        try:
            # Given no mask, Gemma 4's wrapper builds one, and waits for the device to look for packing.
            mask = torch.ones_like(ids)
            output = self.model(input_ids=ids, attention_mask=mask, use_cache=False, return_dict=True, **{NAME: call})
        finally:
            if self._is_borrowed:
                self._patch.remove()
        if "logits" not in output:
            raise ValueError(f"{type(self.model).__name__} has no LM head; load it with AutoModelForCausalLM")
        logits: Tensor = output.logits[0].float()
        return logits


def _ids(tokens: Sequence[Sequence[int]], work: Pass, inputs: Inputs) -> Tensor:
    rows = [*tokens] + [()] * (inputs.rows(len(tokens)) - len(tokens))
    return inputs.add([[0] * (work.width - len(row)) + list(row) for row in rows])
