"""A row's pages and view as they are stored, a layer at a time, and back."""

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
from ..kernels.pages import to_device
from ..lookup.base import Notes, View
from .state import Stored

_PLANES = ("keys", "values", "key_scales", "value_scales")
_PASSAGE_PLANES = tuple(f"passage_{name}" for name in _PLANES)


class Snapshot(NamedTuple):
    view: View | None
    selection: Tensor | None
    notes: Notes
    voted_at: int | None


def export_pages(table: PageTable, snapshot: Snapshot) -> dict[int, Stored]:
    (view, selection, notes, voted_at), numbers, stored = snapshot, {"dropped": table.dropped}, {}
    rest = {name: x for name, x in notes.items() if name != "votes" or voted_at is not None}
    if "votes" in rest and voted_at is not None:
        numbers["voted_at"] = voted_at
    if view:
        numbers |= {"first_block": view.first_block, "expires": view.expires}
        if view.count and selection is not None:
            slots, blocks = to_device(table.blocks(view.first_block), HOST).sort()
            rest["blocks"] = blocks[torch.searchsorted(slots, selection.cpu().contiguous())]
    if table.passages:
        numbers["cut"] = table.cut
    with table.pool, torch.no_grad():
        for number, layer in table.pool.layers.items():
            planes = (
                x[:, table.skip : table.place(table.length)].contiguous() for x in layer.export(table.slots, HOST)
            )
            tensors = {name: x[layer.place].cpu().clone() for name, x in rest.items()}
            if table.passages:
                tensors |= zip(_PASSAGE_PLANES, layer.export(table.passages.slots, HOST), strict=False)
            stored[number] = dict(zip(_PLANES, planes, strict=False)) | tensors, numbers
    return stored


def restore_pages(table: PageTable, layers: Sequence[Stored]) -> Snapshot:
    """The pool's layers must have been made, by a pass through the model."""
    pool, (first, numbers) = table.pool, layers[min(table.pool.layers)]
    config, held, device = pool.config, first["keys"].shape[1], next(iter(pool.layers.values())).device
    for name, number in numbers.items():
        require_count(name, number, 0)
    length, first_block = held + numbers["dropped"] * config.block_size, numbers.get("first_block", numbers["dropped"])
    last_block = config.blocks_at(length + config.n_init * (config.topk == 0))  # Sliding layers once had no sinks.
    if not numbers["dropped"] <= (0 if config.keeps_blocks else first_block) <= first_block <= last_block:
        raise ValueError("the window lies outside the stored tokens")
    with pool:
        extend([table], [held])
        if "cut" in numbers:
            table.passages, table.cut = PageTable(pool, has_sinks=False), numbers["cut"]
            transient = first["passage_keys"].shape[1]
            if not (0 < transient <= config.reread and config.page_start(table.cut) == table.cut <= length):
                raise ValueError("its passages do not fit the stored tokens")
            extend([table.passages], [transient + -transient % config.block_size])
        for number, layer in pool.layers.items():
            if (layers[number][0].keys(), layers[number][1]) != (first.keys(), numbers):
                raise ValueError(f"layer {number} does not fit the others")
            _check(layer, layers[number][0], held, length, first_block, table.passages)
            edges = 0, 0, table.skip, -table.place(held) % config.block_size
            layer.restore(table.slots, [pad(layers[number][0][name], edges) for name in _PLANES if name in first])
            if table.passages:
                layer.restore(
                    table.passages.slots, [layers[number][0][name] for name in _PASSAGE_PLANES if name in first]
                )
    table.length, table.dropped = length, numbers["dropped"]
    notes: dict[str, Tensor | Sequence[Tensor]] = {}
    for name in first.keys() - {*_PLANES, *_PASSAGE_PLANES}:
        each = [layers[number][0][name].to(device) for number in pool.layers]
        notes[name] = torch.stack(each) if name in ("votes", "blocks") else each
    blocks = notes.pop("blocks", None)
    selection = to_device(table.blocks(first_block), device)[blocks] if isinstance(blocks, Tensor) else None
    view = (
        View(first_block, 0 if selection is None else selection.shape[-1], numbers["expires"])
        if "expires" in numbers
        else None
    )
    return Snapshot(view, selection, notes, numbers["voted_at"] if "votes" in notes else None)


def _check(
    layer: PagedLayer, tensors: dict[str, Tensor], held: int, length: int, first_block: int, passages: PageTable | None
) -> None:
    """The fused kernels would follow a wrong block number out of their pool."""
    config, geometry = layer.config, layer.geometry
    planes = zip(_PLANES, layer.pages.planes, strict=False)
    expected: dict[str, object] = {name: ((len(plane), held, plane.shape[-1]), plane.dtype) for name, plane in planes}
    for name, plane in zip(_PASSAGE_PLANES, layer.pages.planes if passages else (), strict=False):
        expected[name] = (len(plane), passages and passages.length, plane.shape[-1]), plane.dtype
    topk = config.topk - config.passage_pages * bool(passages)
    if config.uses_far_keys and config.topk:
        loose = max(length - config.n_init - config.blocks_at(length) * config.block_size, 0)
        expected["summaries"] = (geometry.heads, config.blocks_at(length), geometry.head_dim), layer.dtype
        expected["received"] = (geometry.heads, loose), torch.float32
    for name, count, dtype in (("blocks", topk, torch.long), ("votes", first_block, torch.float32)):
        if name in tensors:
            expected[name] = (geometry.kv_heads, count), dtype
    for name in expected.keys() | tensors.keys():
        x = tensors[name]
        if (x.shape, x.dtype) != expected[name] or (name == "blocks" and not 0 <= x.min() <= x.max() < first_block):
            raise ValueError(f"its {name} do not fit the model or the stored tokens")
