"""A row's pages and scope as they are stored, a layer at a time, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..cache.allocators import HOST
from ..cache.layer import PagedLayer
from ..cache.page_table import PageTable, extend
from ..config import require_count
from ..kernels.attention import Geometry
from ..kernels.pages import to_device
from ..lookup.base import Notes, Scope
from .state import Stored

_NOTES = ("votes", "blocks", "summaries", "received")


class Snapshot(NamedTuple):
    scope: Scope | None
    selection: Tensor | None
    notes: Notes
    voted_at: int | None


def selected_blocks(table: PageTable, scope: Scope | None, selection: Tensor | None) -> Tensor | None:
    """From slots to the numbers of the row's blocks."""
    if not (scope and scope.count) or selection is None:
        return None
    slots, blocks = to_device(table.blocks(scope.first_block), HOST).sort()
    return blocks[torch.searchsorted(slots, selection.cpu().contiguous())]


def export_pages(table: PageTable, snapshot: Snapshot) -> dict[int, Stored]:
    (scope, selection, notes, voted_at), numbers, stored = snapshot, {"dropped": table.dropped}, {}
    rest = {name: x for name, x in notes.items() if name != "votes" or voted_at is not None}
    if "votes" in rest and voted_at is not None:
        numbers["voted_at"] = voted_at
    if scope:
        numbers |= {"first_block": scope.first_block, "expires": scope.expires}
    if (blocks := selected_blocks(table, scope, selection)) is not None:
        rest["blocks"] = blocks
    with table.pool, torch.no_grad():
        for number, place in table.pool.places.items():
            tensors = {name: x[place].cpu().clone() for name, x in rest.items()}
            if layer := table.pool.layers.get(number):
                for name, x in zip(layer.pages.names, layer.export(table.slots, HOST), strict=True):
                    tensors[name] = x[:, table.skip : table.place(table.length)].contiguous()
            ranks = table.pool.geometries[number].ranks
            stored[number] = {name: ranks.joined(x) for name, x in tensors.items()}, numbers
    return stored


def restore_pages(table: PageTable, stored: Sequence[Stored]) -> Snapshot:
    """The pool's layers must have been made, by a pass through the model."""
    pool = table.pool
    layers = {number: _own_heads(stored[number], geometry) for number, geometry in pool.geometries.items()}
    first, numbers = layers[min(pool.layers)]
    config, held, device = pool.config, first["keys"].shape[1], next(iter(pool.layers.values())).device
    for name, number in numbers.items():
        require_count(name, number, 0)
    length, first_block = held + numbers["dropped"] * config.block_size, numbers.get("first_block", numbers["dropped"])
    last_block = config.blocks_at(length + config.n_init * (config.topk == 0))  # Sliding layers once had no sinks.
    if table.lender:
        last_block = table.lender.num_blocks
    if not numbers["dropped"] <= (0 if config.keeps_blocks else first_block) <= first_block <= last_block:
        raise ValueError("the window lies outside the stored tokens")
    retrieved = table.borrowed if table.lender else config.topk
    with pool:
        extend([table], [held])
        for number, geometry in pool.geometries.items():
            tensors, layer = layers[number][0], pool.holder(number)
            if (tensors.keys() & _NOTES, layers[number][1]) != (first.keys() & _NOTES, numbers):
                raise ValueError(f"layer {number} does not fit the others")
            _check(layer, geometry, tensors, held, length, first_block, retrieved)
            if geometry.owner is None:
                edges = 0, 0, table.skip, -table.place(held) % config.block_size
                layer.restore(table.slots, [pad(tensors[name], edges) for name in layer.pages.names])
    table.length, table.dropped = length, numbers["dropped"]
    notes: dict[str, Tensor | Sequence[Tensor]] = {}
    for name in first.keys() & _NOTES:
        each = [layers[number][0][name].to(device) for number in pool.geometries]
        notes[name] = torch.stack(each) if name in ("votes", "blocks") else each
    blocks = notes.pop("blocks", None)
    selection = to_device(table.blocks(first_block), device)[blocks] if isinstance(blocks, Tensor) else None
    scope = (
        Scope(first_block, 0 if selection is None else selection.shape[-1], numbers["expires"])
        if "expires" in numbers
        else None
    )
    return Snapshot(scope, selection, notes, numbers["voted_at"] if "votes" in notes else None)


def _own_heads(stored: Stored, geometry: Geometry) -> Stored:
    """A file holds all heads, so it does not depend on how the model was split."""
    tensors, numbers = stored
    return {name: geometry.ranks.own(x) for name, x in tensors.items()}, numbers


def _check(
    layer: PagedLayer,
    geometry: Geometry,
    tensors: dict[str, Tensor],
    held: int,
    length: int,
    first_block: int,
    retrieved: int,
) -> None:
    """The fused kernels would follow a wrong block number out of their pool."""
    config, expected = layer.config, dict[str, object]()
    for name, plane in zip(layer.pages.names, layer.pages.planes, strict=True) if geometry.owner is None else ():
        expected[name] = (len(plane), held, plane.shape[-1]), plane.dtype
    if config.uses_far_keys and config.topk:
        loose = max(length - config.n_init - config.blocks_at(length) * config.block_size, 0)
        expected["summaries"] = (geometry.heads, config.blocks_at(length), geometry.head_dim), layer.dtype
        expected["received"] = (geometry.heads, loose), torch.float32
    for name, count, dtype in (("blocks", retrieved, torch.long), ("votes", first_block, torch.float32)):
        if name in tensors:
            expected[name] = (geometry.kv_heads, count), dtype
    for name in expected.keys() | tensors.keys():
        x = tensors[name]
        if (x.shape, x.dtype) != expected[name] or (name == "blocks" and not 0 <= x.min() <= x.max() < first_block):
            raise ValueError(f"its {name} do not fit the model or the stored tokens")
