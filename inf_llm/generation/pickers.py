"""How a row chooses its next token."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, PreTrainedTokenizerBase, TopPLogitsWarper

from ..chat_format.reply_formats import ReasoningFormat
from ..chat_format.reply_parser import PROMPT_TAIL
from ..hf.text.tokens import decode, encode_raw
from ..kernels.pages import to_device

Picker = Callable[[Tensor, Sequence[int]], Tensor]  # (logits [vocabulary], the reply so far) -> an id, on their device
FAILED = -1  # In place of an id. A picker that gives it says why in its `error`.
_MODELS_OWN = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def greedy(logits: Tensor, reply: Sequence[int]) -> Tensor:
    return logits.argmax()


def models_own_sampling(model: object) -> dict[str, Any]:
    """What its generation config names, as arguments of a Sampler. One that turns sampling off has temperature 0."""
    config = getattr(model, "generation_config", None)
    named = {name: value for name in _MODELS_OWN if (value := getattr(config, name, None)) is not None}
    do_sample = getattr(config, "do_sample", None)
    if do_sample is None:
        return named
    if do_sample:
        return {"temperature": 1.0} | named
    return named | {"temperature": 0.0}


@dataclass
class Sampler:
    """Each sampler has its own random stream, so a seeded row does not depend on its neighbours."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    min_p: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    prompt: Sequence[int] = ()  # The repetition penalty counts these tokens too.

    def __post_init__(self) -> None:
        if not (self.temperature >= 0 and 0 <= self.top_p <= 1):
            raise ValueError(f"need temperature >= 0 and 0 <= top_p <= 1, not {self.temperature} and {self.top_p}")
        self._generator: torch.Generator | None = None
        self._prompt_tokens: Tensor | None = None
        self._bias: Tensor | None = None

    def __call__(self, logits: Tensor, reply: Sequence[int]) -> Tensor:
        logits = self._penalised(logits, reply)
        if self.temperature < 1e-5:
            return greedy(logits, reply)
        if self._generator is None:
            seed = secrets.randbits(64) if self.seed is None else self.seed % 2**64
            self._generator = torch.Generator(logits.device).manual_seed(seed)
        ranked, tokens = logits.topk(min(self.top_k or len(logits), len(logits)))
        ranked = (ranked[None] / self.temperature).nan_to_num(0, neginf=-torch.inf)  # NaN fails the row, not the batch.
        if self.min_p:
            ranked = MinPLogitsWarper(self.min_p)(None, ranked)
        if self.top_p < 1:
            ranked = TopPLogitsWarper(self.top_p)(None, ranked)
        probabilities = ranked[0].softmax(-1).nan_to_num(1.0)
        return tokens[torch.multinomial(probabilities, 1, generator=self._generator)][0]

    def _penalised(self, logits: Tensor, reply: Sequence[int]) -> Tensor:
        if self.logit_bias:
            if self._bias is None:
                bias = torch.zeros(len(logits), dtype=logits.dtype, device="cpu")
                bias[[*self.logit_bias]] = torch.tensor([*self.logit_bias.values()], dtype=bias.dtype, device="cpu")
                self._bias = to_device(bias, logits.device)
            logits = logits + self._bias
        if self.repetition_penalty != 1:
            if self._prompt_tokens is None:
                self._prompt_tokens = to_device(list(set(self.prompt)), logits.device)
            seen = torch.cat([self._prompt_tokens, to_device(reply, logits.device)])
            own, penalty = logits[seen], self.repetition_penalty
            logits = logits.index_put((seen,), torch.where(own > 0, own / penalty, own * penalty))
        if reply and (self.presence_penalty or self.frequency_penalty):
            said, counts = to_device(list(zip(*Counter(reply).items(), strict=True)), logits.device)
            logits = logits.index_put((said,), logits[said] - (self.presence_penalty + self.frequency_penalty * counts))
        return logits


@dataclass(frozen=True)
class ThinkingBudget:
    """Closes a reply's reasoning once it has so many `tokens`. It began if the reply starts with `opening`."""

    picker: Picker
    tokens: int
    opening: Sequence[int]
    closing: Sequence[int]

    @classmethod
    def of(
        cls,
        picker: Picker,
        tokens: int,
        tokenizer: PreTrainedTokenizerBase,
        form: ReasoningFormat,
        prompt: Sequence[int],
    ) -> ThinkingBudget:
        is_open = decode(tokenizer, prompt[-PROMPT_TAIL:]).rstrip().endswith(form.open)
        opening, closing = (encode_raw(tokenizer, text, None) for text in (form.open, form.close))
        return cls(picker, tokens, [] if is_open else opening, closing)

    def __call__(self, logits: Tensor, reply: Sequence[int]) -> Tensor:
        budget = max(self.tokens, len(self.opening))
        if 0 <= len(reply) - budget < len(self.closing) and self._is_reasoning(list(reply[:budget])):
            return to_device([self.closing[len(reply) - budget]], logits.device)[0]
        return self.picker(logits, reply)

    def _is_reasoning(self, reply: list[int]) -> bool:
        closing = list(self.closing)
        has_closed = any(reply[at : at + len(closing)] == closing for at in range(len(reply)))
        return reply[: len(self.opening)] == list(self.opening) and not has_closed


def sampler_for(temperature: float, top_p: float, seed: int | None) -> Callable[[int], Picker]:
    """Gives row or record i its picker, seeded with `seed + i`."""
    if not Sampler(temperature, top_p).temperature:
        if top_p != 1 or seed is not None:
            raise ValueError("top_p and seed need a temperature above 0")
        return lambda number: greedy
    return lambda number: Sampler(temperature, top_p, seed=None if seed is None else seed + number)
