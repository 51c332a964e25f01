"""Between the columns of a padded input and the chunks in which its rows are read."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..kernels.pages import to_device


class Columns:
    """Hands out some rows' next real tokens, padded on the left, and puts their outputs back in their columns."""

    def __init__(self, inputs: Tensor, mask: Tensor | None, keep: int) -> None:
        size, self._width = inputs.shape[:2]
        real = torch.ones(size, self._width, dtype=torch.bool, device=inputs.device) if mask is None else mask
        self._inputs = inputs
        self._real_columns = (~real).to(torch.uint8).argsort(dim=1, stable=True)
        self._done = torch.zeros(size, 1, dtype=torch.long, device=inputs.device)
        self._keep = min(keep or self._width, self._width)
        self._joined: dict[tuple[str, int], Tensor] = {}

    def take(self, rows: list[int], lengths: list[int]) -> Tensor:
        self._rows, counts = to_device([rows, lengths], self._inputs.device)
        counts, done = counts[:, None], self._done[self._rows]
        places = torch.arange(-max(*lengths, 1), 0, device=counts.device) + counts
        self._is_real = places >= 0
        self._columns = self._real_columns[self._rows[:, None], (places + done).clamp(0, self._width - 1)]
        self._done[self._rows] = done + counts
        return self._inputs[self._rows[:, None], self._columns]

    def put(self, output: Any) -> None:
        for name, value in output.items():
            kept = self._keep if name == "last_hidden_state" else self._width
            rows, places = (self._is_real & (self._columns >= self._width - kept)).nonzero(as_tuple=True)
            columns = self._columns[rows, places] - (self._width - kept)
            for i, part in enumerate(value if isinstance(value, tuple | list) else [value]):
                if isinstance(part, Tensor):
                    part = part.reshape(*self._columns.shape, -1)  # Router logits come flattened.
                    if (name, i) not in self._joined:
                        self._joined[name, i] = part.new_zeros(len(self._inputs), kept, part.shape[-1])
                    here = part.device
                    real = part[rows.to(here), places.to(here)]
                    self._joined[name, i][self._rows[rows].to(here), columns.to(here)] = real

    def finish(self, output: Any) -> None:
        """Replace the last chunk's tensors in `output` by the whole input's."""

        def whole(name: str, i: int, part: Any) -> Any:
            joined = self._joined.get((name, i), part)
            return joined.flatten(0, 1) if isinstance(part, Tensor) and part.ndim == 2 else joined

        for name, value in list(output.items()):
            is_sequence = isinstance(value, tuple | list)
            output[name] = (
                tuple(whole(name, *item) for item in enumerate(value)) if is_sequence else whole(name, 0, value)
            )
