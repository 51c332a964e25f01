"""Pages of keys and values, and spans: the runs of pages that steps attend to."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

Allocator = Callable[[tuple[int, ...], torch.dtype], Tensor]


@dataclass(frozen=True, eq=False)
class Spans:
    """Span e has `lengths[e]` keys at consecutive positions, of which the last `sizes[e]` have queries.

    Its keys start `skip` tokens into the pages that row e of a table [E, G, P] names. All spans' queries lie end to
    end. `extents` [E, 5] has each span's first query, queries and keys, and then a `front` and a `gap`: its queries,
    and its keys from number `front` on, lie `gap` positions further. No position is as high as `reach`.

    If `is_padded`, `lengths` are only upper bounds, so that whatever the host does holds for other extents too. `memo`
    is for what all layers would compute. If the result `may_differ` from the stock model's, any kernel will do.
    """

    sizes: Sequence[int]
    lengths: Sequence[int]
    skip: int
    extents: Tensor
    is_padded: bool = False
    reach_with_gaps: int = 0  # 0 if it has none.
    may_differ: bool = False
    memo: dict[object, object] = field(default_factory=dict)

    @functools.cached_property
    def most_queries(self) -> int:
        return max(self.sizes)

    @functools.cached_property
    def longest(self) -> int:
        return max(self.lengths)

    @functools.cached_property
    def reach(self) -> int:
        return max(self.longest, self.reach_with_gaps)


@dataclass(frozen=True, eq=False)
class Blocks:
    """What tokens choose from. `slots` [R, N] has each row's blocks in order, and -1 for one that cannot be chosen.

    `tokens` [T, 4] has each token's row, the `count` of first blocks among which it chooses, how many it `takes`, and
    up to which block it has `watched`: those beyond its count are scored too, but not taken. No token takes more than
    `most_taken`, or watches more than `most_watched`. Only a `shortlist` of blocks gets its exact mass, and up to
    `most_passed` of its places go to those that earlier layers scored best.
    """

    slots: Tensor
    tokens: Tensor
    most_taken: int
    most_watched: int
    shortlist: int
    most_passed: int


class Planes:
    """Tensors [G, slots, ...] that are resized together."""

    def __init__(self, planes: list[Tensor], allocate: Allocator) -> None:
        self.planes = planes
        self._allocate = allocate
        with torch.inference_mode(False):  # An inference tensor could not take part in a later pass with gradients.
            self.heads = torch.arange(len(planes[0]), device=planes[0].device)[:, None]

    @property
    def capacity(self) -> int:
        return self.planes[0].shape[1]

    def resize(self, capacity: int, kept: Iterable[slice]) -> None:
        """Only the `kept` slots are carried over, so that on a host the others take no memory."""
        if capacity != self.capacity:
            runs = [slice(run.start, min(run.stop, capacity, self.capacity)) for run in kept]
            planes = [self._allocate((old.shape[0], capacity, *old.shape[2:]), old.dtype) for old in self.planes]
            for new, old in zip(planes, self.planes, strict=True):
                for run in runs:
                    new[:, run] = old[:, run]
            self.planes = planes  # Only now, so that a failure leaves the old ones whole.

    def address(self, table: Tensor) -> Tensor:
        """Slots [..., G, P] as `gather` takes them."""
        return table.add(self.heads, alpha=self.capacity)


class Pages(Planes):
    """Un-rotated keys and values [G, slots, S, D]. As int8 each comes with one more plane: a scale per token.

    Latent pages have no planes of values: their keys serve.
    """

    bits = 0  # Unlike a compact index.

    def __init__(
        self, page_shape: tuple[int, int, int], dtype: torch.dtype, allocate: Allocator, is_latent: bool = False
    ) -> None:
        heads, self.page_size, head_dim = page_shape
        self._kinds = kinds = 1 if is_latent else 2
        planes = [allocate((heads, 0, self.page_size, head_dim), dtype) for _ in range(kinds)]
        self.names = ["keys", "values"][:kinds]
        if dtype == torch.int8:
            planes += [allocate((heads, 0, self.page_size, 1), torch.float32) for _ in range(kinds)]
            self.names += ["key_scales", "value_scales"][:kinds]
        super().__init__(planes, allocate)
        self.dtype = dtype

    @property
    def key_planes(self) -> list[Tensor]:
        return self.planes[:: self._kinds]

    @property
    def operands(self) -> list[Tensor]:
        """For a kernel: keys, values and their scales, which only int8 pages have."""
        keys = self.planes[:: self._kinds]
        values = self.planes[self._kinds - 1 :: self._kinds]
        return [keys[0], values[0], *keys[1:], *values[1:]]

    def like(self, capacity: int) -> Pages:
        """Other pages of this kind, which hold nothing yet."""
        twin = copy.copy(self)
        twin.planes = [self._allocate((len(x), capacity, *x.shape[2:]), x.dtype) for x in self.planes]
        return twin

    def encode(self, k: Tensor, v: Tensor) -> list[Tensor]:
        """What each plane holds for these tokens."""
        stored = (k, v)[: self._kinds]
        if self.dtype != torch.int8:
            return [x.to(self.dtype) for x in stored]
        scales = [x.abs().amax(-1, keepdim=True).float().clamp_min(1e-12) / 127 for x in stored]
        return [(x / scale).round().to(torch.int8) for x, scale in zip(stored, scales, strict=True)] + scales

    def write(self, places: Tensor, encoded: Sequence[Tensor]) -> None:
        """Write tokens [G, T, ...] at `places`, [T] or [G, T], each a slot times S plus an offset."""
        for plane, tokens in zip(self.planes, encoded, strict=True):
            plane.flatten(1, 2).index_put_((self.heads, places), tokens)

    def keys(self, address: Tensor, dtype: torch.dtype) -> Tensor:
        return _decode([gather(plane, address) for plane in self.key_planes], dtype)

    def values(self, address: Tensor, dtype: torch.dtype) -> Tensor:
        return _decode([gather(plane, address) for plane in self.operands[1::2]], dtype)


class Scattered(NamedTuple):
    """Pages of which some lie on the host. `frames` [G, slots] has each one's place in `pages`, or -1 for those.

    `slabs` [planes, N] has the addresses of the host's tensors [G, slab_size, S, D], which hold slot after slot.
    """

    pages: Pages
    frames: Tensor
    slabs: Tensor
    slab_size: int


def gather(plane: Tensor, address: Tensor) -> Tensor:
    """A copy of whole pages, [..., G, P * S, D]."""
    return plane.flatten(0, 1).index_select(0, address.flatten()).view(*address.shape[:-1], -1, plane.shape[-1])


def to_device(numbers: Sequence[object] | Tensor, device: torch.device) -> Tensor:
    """Whole numbers or a host tensor on `device`, without waiting for it."""
    host = numbers if isinstance(numbers, Tensor) else torch.tensor(numbers, dtype=torch.long, device="cpu")
    return host.to(device, non_blocking=device.type == "cuda")


def tile_elements(device: torch.device) -> int:
    """The size of a torch twin's temporaries: a processor wants them in its cache, and a GPU wants few launches."""
    return 2**20 if device.type == "cpu" else 2**26


def _decode(planes: list[Tensor], dtype: torch.dtype) -> Tensor:
    return (planes[0] * planes[1] if len(planes) == 2 else planes[0]).to(dtype)
