"""One process's part in a run that several may share."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
    """It takes every `count`th record, from record `number` on.

    The processes that hold one copy of a model have the same shard. All of them compute, and one `writes`.
    """

    number: int = 0
    count: int = 1
    writes: bool = True

    @classmethod
    def of(cls, rank: int, world_size: int, tp_size: int = 1) -> Shard:
        if rank >= world_size:
            raise ValueError(f"--rank {rank} must be below --world-size {world_size}")
        if world_size % tp_size:
            raise ValueError(
                f"model.tp_size={tp_size} needs torchrun to start a multiple of {tp_size} processes, not {world_size}"
            )
        return cls(rank // tp_size, world_size // tp_size, writes=rank % tp_size == 0)

    def records(self, total: int) -> range:
        return range(self.number, total, self.count)


WHOLE = Shard()
