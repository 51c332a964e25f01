"""Between the columns of a padded input and the passes in which its rows are read."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn
from transformers.utils import ModelOutput

from ...attention.scheduler import Pass
from ...kernels.pages import to_device
from ...rows.driver import Backlog


class Columns:
    """Hands out a pass's real tokens, padded on the left, and puts the last `keep` outputs back in their columns."""

    def __init__(
        self, inputs: Tensor, mask: Tensor | None, backlogs: Sequence[Backlog], keep: int, embed: nn.Module
    ) -> None:
        self._inputs = inputs
        self._width = inputs.shape[1]
        self._embed = embed
        real = [range(self._width)] * len(inputs) if mask is None else [own.nonzero()[:, 0].tolist() for own in mask]
        self._real = dict(zip(backlogs, enumerate(real), strict=True))
        self._keep = min(keep or self._width, self._width)
        self._joined: dict[tuple[str, int], Tensor] = {}

    def take(self, backlogs: Sequence[Backlog], work: Pass) -> Tensor:
        ends = work.ends
        rows = [0] * ends[-1]
        columns = [-1] * ends[-1]
        for backlog, chunk, end in zip(backlogs, work.chunks, ends, strict=True):
            row, real = self._real[backlog]
            own = slice(end - len(chunk.given), end)
            rows[own] = [row] * len(chunk.given)
            columns[own] = real[chunk.given.start : chunk.given.stop]
        places = to_device([rows, columns], self._inputs.device)
        inputs = self._inputs[places[0], places[1]]
        for chunk, end in zip(work.chunks, ends, strict=True):
            if chunk.lead:  # It has no columns.
                ids = to_device(list(chunk.lead), inputs.device)
                inputs[end - chunk.size : end - len(chunk.given)] = ids if inputs.ndim == 1 else self._embed(ids)
        self._taken = places.unflatten(1, (-1, work.width))
        return inputs.unflatten(0, (-1, work.width))

    def put(self, output: ModelOutput) -> None:
        self._latest = output
        for name, value in output.items():
            kept = self._keep if name == "last_hidden_state" else self._width
            for i, part in enumerate(value if isinstance(value, tuple | list) else [value]):
                if isinstance(part, Tensor):
                    rows, columns = self._taken.to(part.device)
                    if (name, i) not in self._joined:  # Its first column takes what is not wanted.
                        self._joined[name, i] = part.new_zeros(len(self._inputs), 1 + kept, part.shape[-1])
                    columns = (columns - (self._width - kept) + 1).clamp_min(0)
                    self._joined[name, i][rows, columns] = part.reshape(*rows.shape, -1)  # Router logits come flat.

    def finish(self) -> ModelOutput:
        """The last pass's output, with the whole input's tensors in the place of its own."""
        output = self._latest

        def whole(name: str, i: int, part: object) -> object:
            if not isinstance(part, Tensor):
                return part
            return self._joined[name, i][:, 1:].flatten(0, int(part.ndim == 2)).contiguous()

        for name, value in list(output.items()):
            is_sequence = isinstance(value, tuple | list)
            output[name] = tuple(whole(name, *x) for x in enumerate(value)) if is_sequence else whole(name, 0, value)
        return output
