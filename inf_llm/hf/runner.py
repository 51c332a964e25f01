"""Runs a model on rows that the caller owns, with no mask and no transformers cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..attention.batch import Batch
from ..attention.memory import require_room_for
from ..attention.row_cache import RowCache, Store
from ..kernels.pages import to_device
from .anatomy import fit_settings, input_device
from .forward import Pass
from .hooks import NAME
from .patch import Patch, find_patch


class _LastLayerReached(Exception):
    pass


class Runner:
    """An unpatched model is patched for the length of each pass, with full attention.

    `settings` take the place of the model's own, for this runner only.
    """

    def __init__(self, model: Any, settings: Mapping[str, Any] | None = None) -> None:
        installed = find_patch(model)
        self.model = model
        self._patch = installed or Patch(model, {"type": "origin"} if settings is None else {})
        self._is_borrowed = installed is None
        self.decoder = self._patch.decoder
        self.layers = self._patch.layers
        self.config = self._patch.config
        if settings is not None:
            self.config = fit_settings(self.decoder.config, {"fattn": self.config.fattn, **settings})
        self.device = input_device(self.decoder)
        self.vocab_size: int = self.decoder.get_input_embeddings().num_embeddings

    def new_row(self) -> RowCache:
        """An empty row in a new store. Its forks can share a batch."""
        return RowCache(Store(self.layers, self.config, id(self.decoder)))

    def require_own(self, store: Store) -> None:
        store.require_like(self.new_row().store)

    def require_room(self, store: Store, lengths: Sequence[int]) -> None:
        require_room_for(store, lengths, self.device, self.decoder.dtype)

    def logits(self, batch: Batch, tokens: Sequence[Sequence[int]], keep: Sequence[int]) -> Tensor:
        """Read each row's tokens. The LM head runs on the last `keep` of each -> fp32 [sum(keep), vocabulary]."""
        width = max(batch.lengths)
        wanted = [(row + 1) * width - back for row, count in enumerate(keep) for back in range(count, 0, -1)]
        output = self._run(tokens, Pass(batch, width, to_device(wanted, self.device)))
        if "logits" not in output:
            raise ValueError(f"{type(self.model).__name__} has no LM head; load it with AutoModelForCausalLM")
        logits: Tensor = output.logits[0].float()
        return logits

    def observe(
        self, batch: Batch, tokens: Sequence[Sequence[int]], last_layer: int, see: Callable[[int, Tensor, Tensor], None]
    ) -> None:
        """Show `see` each layer's un-rotated queries and keys, and stop at `last_layer`."""

        def see_and_stop(layer: int, q: Tensor, k: Tensor) -> None:
            see(layer, q, k)
            if layer == last_layer:
                raise _LastLayerReached

        with suppress(_LastLayerReached):
            self._run(tokens, Pass(batch, max(batch.lengths), observe=see_and_stop))

    def _run(self, tokens: Sequence[Sequence[int]], handler: Pass) -> Any:
        ids = to_device([[0] * (handler.width - len(row)) + list(row) for row in tokens], self.device)
        if self._is_borrowed:
            self._patch.install()
        try:
            with torch.inference_mode():
                options = {"use_cache": False, "return_dict": True, NAME: handler}
                return self.model(input_ids=ids, position_ids=torch.zeros_like(ids), **options)
        finally:
            if self._is_borrowed:
                self._patch.remove()
