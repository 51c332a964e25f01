"""One row in the layers that keep a state of fixed size. What the tensors mean is the model's business."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ..kernels.inputs import Inputs
from ..lookup.base import Role
from .state import Step, Stored
from .store import CHECKPOINTS, Layout


class RecurrentState:
    """A LayerState. It cannot go back, so it keeps a checkpoint after each of its last few chunks of prompts.

    Its tensors [1, ...] are replaced and never changed, so a fork shares them.
    """

    def __init__(self, layout: Layout) -> None:
        self.num_tokens = 0
        self._layout = layout
        self._tensors: Mapping[str, Tensor] = {}
        self._checkpoints: Mapping[int, Mapping[str, Tensor]] = {}

    @property
    def nbytes(self) -> int:
        return sum(
            {id(x): x.nbytes for each in (self._tensors, *self._checkpoints.values()) for x in each.values()}.values()
        )

    @property
    def checkpoints(self) -> Sequence[int]:
        return list(self._checkpoints)

    @classmethod
    @contextmanager
    def plan(
        cls, rows: Sequence[RecurrentState], steps: Sequence[Sequence[Step]], inputs: Inputs
    ) -> Iterator[dict[str, Tensor]]:
        """The rows' tensors as a batch, which the pass updates; none if all rows are new. No row may be padded."""
        batch = {}
        for name, like in next((row._tensors for row in rows if row._tensors), {}).items():
            each = [row._tensors[name] if row._tensors else torch.zeros_like(like) for row in rows]
            joined = torch.cat(each + each[:1] * (inputs.rows(len(rows)) - len(rows)))
            batch[name] = inputs.add(joined) if inputs.is_padded else joined
        yield batch
        parts = {name: (x.clone() if inputs.is_padded else x).split(1) for name, x in batch.items()}
        for i, (row, own) in enumerate(zip(rows, steps, strict=True)):
            if own:
                row._advance({name: split[i] for name, split in parts.items()}, own)

    def fork(self) -> RecurrentState:
        return copy.copy(self)

    def can_truncate(self, length: int) -> bool:
        return length in (0, self.num_tokens, *self._checkpoints)

    def truncate(self, length: int) -> None:
        if length < self.num_tokens:
            self._tensors = self._checkpoints.get(length, {})
            self.num_tokens = length
            self._checkpoints = {at: tensors for at, tensors in self._checkpoints.items() if at <= length}

    def export(self) -> dict[int, Stored]:
        """As one more layer, after those that attend."""
        tensors = {name: x.detach().clone() for name, x in self._tensors.items()}
        return {len(self._layout.layers): (tensors, {"tokens": self.num_tokens})}

    def restore(self, layers: Sequence[Stored]) -> None:
        tensors, numbers = layers[len(self._layout.layers)]
        known = self._layout.recurrent
        shapes = {name: x.shape for name, x in tensors.items() if x.is_floating_point()}
        if shapes != {name: shape for name, (shape, _) in known.items()}:
            raise ValueError("its recurrent states do not fit the model")
        self._tensors = {name: tensors[name].to(device) for name, (_, device) in known.items()}
        self.num_tokens = numbers["tokens"]

    def _advance(self, tensors: Mapping[str, Tensor], steps: Sequence[Step]) -> None:
        self._tensors = tensors
        self.num_tokens += sum(step.size for step in steps)
        if steps[-1].role in (Role.BULK, Role.QUESTION):
            self._tensors = {name: x.clone() for name, x in tensors.items()}  # A view would keep its whole batch.
            self._checkpoints = dict([*self._checkpoints.items(), (self.num_tokens, self._tensors)][-CHECKPOINTS:])
