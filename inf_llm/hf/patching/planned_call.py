"""One pass through the decoder, as it was planned."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from ...attention.plan import Plan
from ...system.override import Keywords
from ..model.hooks import NAME, cache_keyword, whole_queries
from ..model.recurrent import cache_holding, states_in


class EndOfPass(Exception):
    """Stops the model within a layer, when nothing that it would still compute is wanted."""


@dataclass
class PlannedCall:
    """The Handler of one pass. `wanted` picks positions of the flattened [B * L] output for the LM head."""

    plan: Plan
    wanted: Tensor | None = None
    observe: Callable[[int, Tensor, Tensor], None] | None = None

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: Keywords) -> Tensor:
        if options.get("dropout") or options["is_causal"] is False:
            raise ValueError("inf_llm supports neither attention dropout nor is_causal=False")
        if q.shape[2] != self.plan.work.width:
            raise ValueError("the model adds tokens of its own, as prompt tuning does; use model.generate with it")
        number, plan = self.plan.layers[layer]
        if self.observe:
            ranks = self.plan.layout.layers[number].ranks
            self.observe(number, ranks.joined(q, 1), ranks.joined(k, 1))
        if self.plan.work.is_for_keys and number == self.plan.layout.last_to_store:
            plan.write(number, k, v)
            raise EndOfPass
        return plan.attend(number, q, k, v, options.get("s_aux"))

    def run(self, decoder: PreTrainedModel, forward: Callable[..., ModelOutput], kwargs: Keywords) -> ModelOutput:
        """The model gets a mask only so that it does not wait for the device to look for packing."""
        inputs = kwargs["input_ids"] if kwargs.get("input_ids") is not None else kwargs["inputs_embeds"]
        zeros = torch.zeros(inputs.shape[:2], dtype=torch.long, device=inputs.device)
        positions = zeros if self.plan.positions is None else self.plan.positions
        kwargs = kwargs | {NAME: self, "position_ids": positions, "attention_mask": zeros == 0} | whole_queries(decoder)
        if self.plan.recurrent is None:
            output = forward(**kwargs)
        else:
            output = self._run_with_states(self.plan.recurrent, decoder, forward, kwargs)
        if self.wanted is not None:
            hidden = output.last_hidden_state.flatten(0, 1)
            output["last_hidden_state"] = hidden[self.wanted.to(hidden.device)][None]
        return output

    def _run_with_states(
        self, states: dict[str, Tensor], decoder: PreTrainedModel, forward: Callable[..., ModelOutput], kwargs: Keywords
    ) -> ModelOutput:
        keyword = cache_keyword(decoder)
        cache = cache_holding(states, self.plan.layout.recurrent, len(decoder.layers))
        try:
            output = forward(**kwargs | {keyword: cache})
        finally:  # An observer stops the pass early.
            states.update(states_in(cache))
        return type(output)(**{**output, keyword: kwargs.get(keyword)})
