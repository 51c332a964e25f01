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
from ..kernels.attention import Geometry
from ..kernels.pages import to_device
from ..lookup.base import Carried, Scope
from ..settings.checks import require_count
from ..settings.config import AttentionConfig
from .state import Stored

_CARRIED = ("blocks", "summaries", "received")


class Snapshot(NamedTuple):
    scope: Scope | None
    selection: Tensor | None
    carried: Carried


def block_numbers(table: PageTable, scope: Scope, selection: Tensor) -> Tensor:
    """From slots to the numbers of the row's blocks."""
    slots, blocks = to_device(table.blocks(scope.first_block), HOST).sort()
    return blocks[torch.searchsorted(slots, selection.cpu().contiguous())]


def export_pages(table: PageTable, snapshot: Snapshot) -> dict[int, Stored]:
    scope, selection, carried = snapshot
    numbers = {"dropped": table.dropped}
    rest = {name: x for name, x in carried.items() if name in _CARRIED}
    if scope and not table.pool.config.looks_per_token:
        numbers |= {"first_block": scope.first_block, "expires": scope.expires}
    if scope and scope.count and selection is not None:
        rest["blocks"] = block_numbers(table, scope, selection)
    stored = {}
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
    layers = {number: _own_part(stored[number], geometry, pool.config) for number, geometry in pool.geometries.items()}
    first, numbers = layers[min(pool.layers)]
    config = pool.config
    held = first["keys"].shape[1]
    device = next(iter(pool.layers.values())).device
    for name, number in numbers.items():
        require_count(name, number, 0)
    length = held + numbers["dropped"] * config.block_size
    first_block = numbers.get("first_block", numbers["dropped"])
    _check_window(table, numbers["dropped"], first_block, length)
    retrieved = table.borrowed if table.lender else config.topk
    with pool:
        extend([table], [held])
        for number, geometry in pool.geometries.items():
            tensors = layers[number][0]
            layer = pool.holder(number)
            if (tensors.keys() & _CARRIED, layers[number][1]) != (first.keys() & _CARRIED, numbers):
                raise ValueError(f"layer {number} does not fit the others")
            _check(layer, geometry, tensors, held, length, first_block, retrieved)
            if geometry.owner is None:
                edges = 0, 0, table.skip, -table.place(held) % config.block_size
                layer.restore(table.slots, [pad(tensors[name], edges) for name in layer.pages.names])
    table.length = length
    table.dropped = numbers["dropped"]
    carried: dict[str, Tensor | Sequence[Tensor]] = {}
    for name in first.keys() & _CARRIED:
        each = [layers[number][0][name].to(device) for number in pool.geometries]
        carried[name] = torch.stack(each) if name == "blocks" else each
    blocks = carried.pop("blocks", None)
    selection = to_device(table.blocks(first_block), device)[blocks] if isinstance(blocks, Tensor) else None
    scope = None
    if "expires" in numbers and not config.looks_per_token:
        scope = Scope(first_block, 0 if selection is None else selection.shape[-1], numbers["expires"])
    return Snapshot(scope, selection, carried)


def _check_window(table: PageTable, dropped: int, first_block: int, length: int) -> None:
    config = table.pool.config
    if table.lender:
        last_block = table.lender.num_blocks
    elif config.topk:
        last_block = config.blocks_at(length)
    else:
        last_block = config.blocks_at(length + config.n_init)  # Sliding layers once had no sinks.
    may_have_dropped = 0 if config.keeps_blocks else first_block
    if dropped > may_have_dropped or first_block > last_block:
        raise ValueError("the window lies outside the stored tokens")


def _own_part(stored: Stored, geometry: Geometry, config: AttentionConfig) -> Stored:
    """A file holds all heads, so it does not depend on how the model was split.

    Before version 4 the mass lookup chose for several tokens at once, and stored its choice and its scores.
    """
    tensors, numbers = stored
    outdated = ("votes", "blocks") if config.looks_per_token else ("votes",)
    return {name: geometry.ranks.own(x) for name, x in tensors.items() if name not in outdated}, numbers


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
    config = layer.config
    expected: dict[str, object] = {}
    if geometry.owner is None:
        for name, plane in zip(layer.pages.names, layer.pages.planes, strict=True):
            expected[name] = (len(plane), held, plane.shape[-1]), plane.dtype
    if config.uses_far_keys and config.topk:
        loose = max(length - config.n_init - config.blocks_at(length) * config.block_size, 0)
        expected["summaries"] = (geometry.heads, config.blocks_at(length), geometry.head_dim), layer.dtype
        expected["received"] = (geometry.heads, loose), torch.float32
    if "blocks" in tensors:
        expected["blocks"] = (geometry.kv_heads, retrieved), torch.long
    for name in expected.keys() | tensors.keys():
        x = tensors[name]
        if (x.shape, x.dtype) != expected[name] or (name == "blocks" and not 0 <= x.min() <= x.max() < first_block):
            raise ValueError(f"its {name} do not fit the model or the stored tokens")
