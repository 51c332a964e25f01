"""Models that transformers splits over processes, by their heads."""

from __future__ import annotations

import os

import torch
from torch import distributed, nn

from ...kernels.ranks import ALONE, Ranks
from .hooks import UnsupportedModelError


def ranks_of(model: nn.Module) -> Ranks:
    """The processes that run each pass of this model together."""
    meshes = (vars(module).get("_device_mesh") for module in model.modules())
    mesh = next((mesh for mesh in meshes if mesh is not None), None)
    if mesh is None:
        return ALONE
    sizes = dict(zip(mesh.mesh_dim_names or ["tp"], mesh.shape, strict=True))
    if sizes.get("pp", 1) > 1:
        raise UnsupportedModelError(model, "it is split by pipeline parallelism; use tp_size or device_map")
    if sizes.get("tp", 1) == 1:
        return ALONE
    group = mesh.get_group("tp") if mesh.ndim > 1 else mesh.get_group()
    return Ranks(group, torch.device(mesh.device_type))


def join_peers(tp_size: int) -> None:
    """Make each `tp_size` neighbouring processes of a launch a world of their own, so that none waits for another."""
    launched = int(os.environ.get("WORLD_SIZE", 1))
    if launched % tp_size:
        raise ValueError(
            f"model.tp_size={tp_size} needs torchrun to start a multiple of {tp_size} processes, not {launched}"
        )
    if distributed.is_initialized():
        return
    store, rank, _ = next(distributed.rendezvous("env://"))
    copy, rank_in_copy = divmod(rank, tp_size)
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group(
        "nccl" if torch.cuda.is_available() else "gloo",
        store=distributed.PrefixStore(f"copy {copy}", store),
        rank=rank_in_copy,
        world_size=tp_size,
    )
