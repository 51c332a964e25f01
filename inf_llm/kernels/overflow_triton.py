"""Copies pages together from wherever they lie. A GPU can read pinned host memory, so the host need not know which."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from .pages import Pages, Scattered
from .spans_triton import LAUNCH_OPTIONS

_TILE = 2048


@triton.jit(do_not_specialize=["width", "capacity", "slots"])
def collect_kernel(
    plane: tl.tensor,  # [G, capacity, PAGE]
    frames: tl.tensor,  # [G, slots]
    slabs: tl.tensor,  # The address of each [G, SLAB, PAGE]
    table: tl.tensor,  # [T, G, width]
    out: tl.tensor,  # [G, T * width, PAGE]
    width: tl.tensor,
    capacity: tl.tensor,
    slots: tl.tensor,
    G: tl.constexpr,
    SLAB: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program copies one page of one KV head."""
    i_page = tl.program_id(0).to(tl.int64)
    i_head = tl.program_id(1).to(tl.int64)
    i_slot = tl.load(table + (i_page // width * G + i_head) * width + i_page % width)
    i_frame = tl.load(frames + i_head * slots + i_slot)
    p_slab = tl.multiple_of(tl.load(slabs + i_slot // SLAB).to(tl.pointer_type(out.dtype.element_ty)), 16)
    p_on_host = p_slab + (i_head * SLAB + i_slot % SLAB) * PAGE
    p_on_device = plane + (i_head * capacity + i_frame) * PAGE
    p_out = out + (i_head * tl.num_programs(0) + i_page) * PAGE
    for i_first in range(0, PAGE, TILE):
        o_page = i_first + tl.arange(0, TILE)
        m_page = o_page < PAGE
        if i_frame < 0:
            tl.store(p_out + o_page, tl.load(p_on_host + o_page, mask=m_page), mask=m_page)
        else:
            tl.store(p_out + o_page, tl.load(p_on_device + o_page, mask=m_page), mask=m_page)


def collect_options(heads: int, slab_size: int, page_elements: int) -> dict[str, int]:
    return {"G": heads, "SLAB": slab_size, "PAGE": page_elements, "TILE": _TILE, **LAUNCH_OPTIONS}


def collect(table: Tensor, source: Scattered) -> tuple[Tensor, Pages]:
    """The pages that slots [T, G, K] name, as a table of that shape into new pages on the device."""
    tokens, heads, width = table.shape
    pages = source.pages.like(tokens * width)
    numbers = width, source.pages.capacity, source.frames.shape[1]
    for plane, slabs, out in zip(source.pages.planes, source.slabs, pages.planes, strict=True):
        options = collect_options(heads, source.slab_size, plane.shape[2] * plane.shape[3])
        with torch.cuda.device_of(plane):
            collect_kernel[tokens * width, heads](plane, source.frames, slabs, table, out, *numbers, **options)
    return torch.arange(tokens * width, device=table.device).view(tokens, 1, width), pages
