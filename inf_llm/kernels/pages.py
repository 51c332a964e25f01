"""Pages of keys and values, and spans: the runs of pages that steps attend to."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

Allocator = Callable[[tuple[int, ...], torch.dtype], Tensor]


@dataclass(frozen=True, eq=False)
class Spans:
    """Span e has `lengths[e]` keys at consecutive positions, of which the last `sizes[e]` have queries.

    Its keys start `skip` tokens into the pages that row e of a table [E, G, P] names. All spans' queries lie end to
    end. `extents` [E, 3] has each span's first query, queries and keys. If `is_padded`, `lengths` are only upper
    bounds, so that whatever the host does holds for other extents too. `memo` is for what all layers would compute.
    """

    sizes: Sequence[int]
    lengths: Sequence[int]
    skip: int
    extents: Tensor
    is_padded: bool = False
    memo: dict[object, object] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Blocks:
    """Row r has blocks in `slots[r, :counts[r]]`, and repeats one of them after that. `bounds[r]` >= `counts[r]`."""

    slots: Tensor
    counts: Tensor
    bounds: Sequence[int]


class Planes:
    """Tensors [G, slots, ...] that are resized together."""

    def __init__(self, planes: list[Tensor], allocate: Allocator) -> None:
        self.planes = planes
        self._allocate = allocate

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


class Pages(Planes):
    """Un-rotated keys and values [G, slots, S, D]. As int8 each comes with one more plane: a scale per token.

    Latent pages have no planes of values: their keys serve.
    """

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
        with torch.inference_mode(False):  # An inference tensor could not take part in a later pass with gradients.
            self.heads = torch.arange(heads, device=planes[0].device)[:, None]

    @property
    def operands(self) -> list[Tensor]:
        """For a kernel: keys, values and their scales, which only int8 pages have."""
        keys = self.planes[:: self._kinds]
        values = self.planes[self._kinds - 1 :: self._kinds]
        return [keys[0], values[0], *keys[1:], *values[1:]]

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

    def address(self, table: Tensor) -> Tensor:
        """Slots [..., G, P] as `gather` takes them."""
        return table.add(self.heads, alpha=self.capacity)

    def keys(self, address: Tensor, dtype: torch.dtype) -> Tensor:
        return _decode([gather(plane, address) for plane in self.operands[0::2]], dtype)

    def values(self, address: Tensor, dtype: torch.dtype) -> Tensor:
        return _decode([gather(plane, address) for plane in self.operands[1::2]], dtype)

    def keys_in(self, slots: slice | Tensor, dtype: torch.dtype) -> Tensor:
        """The keys in slots [R, N], as [R, G, N * S, D]; for a slice, one row's, read in place."""
        if isinstance(slots, slice):
            return _decode([plane[None, :, slots].flatten(2, 3) for plane in self.operands[0::2]], dtype)
        return self.keys(self.address(slots[:, None]), dtype)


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
