"""Copies tokens' keys and values from one row to the end of another. They hold no position, so any place will do."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from ..cache.layer import Writes
from ..cache.page_table import extend
from ..kernels.inputs import Inputs
from .kv_cache import KVCache


def copy_out(row: KVCache, tokens: range) -> dict[str, Tensor]:
    """Each layer's planes, [G, len(tokens), ...]. The row must still have these tokens in all layers."""
    planes = {}
    for state in row.paged:
        table = state.table
        size = table.pool.config.block_size
        first_page, skipped = divmod(table.place(tokens.start), size)
        slots = table.slots[first_page : table.pages_for(tokens.stop)]
        with table.pool:
            for number, layer in table.pool.layers.items():
                for name, plane in zip(layer.pages.names, layer.export(slots, layer.device), strict=True):
                    planes[f"{number}.{name}"] = plane[:, skipped : skipped + len(tokens)]
    return planes


def copy_in(row: KVCache, planes: Mapping[str, Tensor]) -> None:
    """Append what `copy_out` gave. A pass through the model must have made the layers of the row's store."""
    count = next(iter(planes.values())).shape[1]
    for state in row.paged:
        pool = state.table.pool
        with pool:
            (places,) = extend([state.table], [count])
            inputs = Inputs(next(iter(pool.layers.values())).device)
            writes = Writes.of([places], places, [pool.is_indexed], pool.config.block_size, inputs)
            for number, layer in pool.layers.items():
                layer.write(writes, [planes[f"{number}.{name}"].to(layer.device) for name in layer.pages.names])
            state.note_copy()
