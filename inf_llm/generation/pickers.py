"""How a row chooses its next token."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Picker = Callable[[Tensor, Sequence[int]], int]  # (logits [vocabulary], the reply so far) -> id


def greedy(logits: Tensor, reply: Sequence[int]) -> int:
    return int(logits.argmax())


@dataclass
class Sampler:
    """Each sampler has its own random stream, so a seeded row does not depend on its neighbours."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    prompt: Sequence[int] = ()  # The repetition penalty counts these tokens too.

    def __post_init__(self) -> None:
        if not (self.temperature >= 0 and 0 <= self.top_p <= 1):
            raise ValueError(f"need temperature >= 0 and 0 <= top_p <= 1, not {self.temperature} and {self.top_p}")
        self._prompt_tokens = set(self.prompt)
        self._generator = torch.Generator()
        if self.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(self.seed % 2**64)

    def __call__(self, logits: Tensor, reply: Sequence[int]) -> int:
        logits = self._penalised(logits.to("cpu", copy=True), reply)
        if self.temperature < 1e-5:
            return greedy(logits, reply)
        ranked, tokens = logits.topk(min(self.top_k or len(logits), len(logits)))
        probabilities = (ranked / self.temperature).softmax(-1)
        if self.top_p < 1:
            probabilities[1:][probabilities.cumsum(-1)[:-1] >= self.top_p] = 0
        return int(tokens[torch.multinomial(probabilities, 1, generator=self._generator)])

    def _penalised(self, logits: Tensor, reply: Sequence[int]) -> Tensor:
        if self.repetition_penalty != 1:
            seen = list(self._prompt_tokens.union(reply))
            logits[seen] *= torch.where(logits[seen] > 0, 1 / self.repetition_penalty, self.repetition_penalty)
        if reply and (self.presence_penalty or self.frequency_penalty):
            counts = Counter(reply)
            logits[list(counts)] -= self.presence_penalty + self.frequency_penalty * torch.tensor([*counts.values()])
        return logits
