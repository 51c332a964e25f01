"""The processes over which tensor parallelism splits a model."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Ranks:
    """With no `group` there is one process, and nothing is exchanged.

    Each method waits for all ranks, so they must call the same ones in the same order.
    """

    group: distributed.ProcessGroup | None = None
    device: torch.device | None = None  # Of the tensors that the group can exchange.

    @property
    def count(self) -> int:
        return 1 if self.group is None else self.group.size()

    def sum(self, x: Tensor) -> Tensor:
        if self.group is None:
            return x
        total = x.to(self.device, copy=True).contiguous()
        distributed.all_reduce(total, group=self.group)
        return total.to(x.device)

    def mean(self, x: Tensor) -> Tensor:
        return x if self.group is None else self.sum(x) / self.count

    def joined(self, x: Tensor, dim: int = 0) -> Tensor:
        """Each rank's `x`, end to end."""
        if self.group is None:
            return x
        own = x.to(self.device).contiguous()
        parts = [torch.empty_like(own) for _ in range(self.count)]
        distributed.all_gather(parts, own, group=self.group)
        return torch.cat(parts, dim).to(x.device)

    def own(self, x: Tensor) -> Tensor:
        """This rank's part of what `joined` gave."""
        return x if self.group is None else x.tensor_split(self.count)[self.group.rank()]

    def first(self, x: Tensor) -> Tensor:
        """The first rank's `x`."""
        return x if self.group is None else self.joined(x[None])[0]

    def agree(self, x: Tensor) -> bool:
        """Whether all ranks hold the same values."""
        if self.group is None:
            return True
        each = self.joined(x[None])
        return bool((each == each[0]).all())

    def any(self, flag: bool) -> bool:
        return flag if self.group is None else bool(self.sum(torch.tensor([int(flag)], device="cpu")))


ALONE = Ranks()
