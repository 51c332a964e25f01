"""A pass, planned for every kind of layer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..kernels.inputs import Inputs
from .scheduler import Pass
from .state import LayerPlan


@contextmanager
def planned(work: Pass, inputs: Inputs) -> Iterator[dict[int, LayerPlan]]:
    """Each layer's plan. The model runs inside the block; if it raises, the rows are left unusable."""
    rows, steps = [chunk.reading.row for chunk in work.chunks], [chunk.steps for chunk in work.chunks]
    with ExitStack() as stack:
        plans = [
            stack.enter_context(states[0].plan(states, steps, work.width, work.upcoming, inputs))
            for states in zip(*[row.states for row in rows], strict=True)
        ]
        yield {number: plans[kind] for number, kind in rows[0].store.kind_of.items()}
