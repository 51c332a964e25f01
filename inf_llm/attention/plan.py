"""A pass, planned for every kind of layer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from torch import Tensor

from ..kernels.inputs import Inputs
from .paged_plan import PagedPlan
from .paged_state import PagedState
from .recurrent_state import RecurrentState
from .scheduler import Pass
from .state import Columns
from .store import Layout


@dataclass(frozen=True)
class Plan:
    """`layers` has each layer that attends, by the model's own index: its number among those, and its plan.

    `positions` [B, L] are the queries' places among the keys that they see, if the model needs them. `recurrent` is
    for the pass to update, if the rows keep such a state.
    """

    layout: Layout
    work: Pass
    layers: Mapping[int, tuple[int, PagedPlan]]
    positions: Tensor | None
    recurrent: dict[str, Tensor] | None


@contextmanager
def planned(work: Pass, inputs: Inputs) -> Iterator[Plan]:
    """The model runs inside the block; if it raises, the rows are left unusable."""
    rows = [chunk.row for chunk in work.chunks]
    steps = [chunk.steps for chunk in work.chunks]
    width = work.width
    store, layout = rows[0].store, rows[0].store.layout
    if layout.limit and max(chunk.row.num_tokens + chunk.size for chunk in work.chunks) > layout.limit:
        raise ValueError(f"this model's rope changes past {layout.limit:,} tokens; to read more, call patch_hf first")
    columns = Columns(work.ends, width if work.is_packed else inputs.rows(len(rows)) * width)
    with ExitStack() as stack:
        plans = [
            stack.enter_context(PagedState.plan(states, steps, columns, work.upcoming, inputs))
            for states in zip(*[row.paged for row in rows], strict=True)
        ]
        recurrent = [row.recurrent for row in rows if row.recurrent]
        yield Plan(
            layout,
            work,
            {index: (number, plans[store.kind_of[number]]) for number, index in enumerate(layout.indices)},
            inputs.add(plans[store.main_kind].positions()).view(-1, width) if layout.needs_positions else None,
            stack.enter_context(RecurrentState.plan(recurrent, steps, inputs)) if recurrent else None,
        )
