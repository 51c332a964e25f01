"""An example of a plugin: a lookup of one's own."""

import torch

from inf_llm import BlockLookup, register_lookup


class BestKey(BlockLookup):
    """A block is as good as its best match with any query."""

    def score(self, queries: torch.Tensor, keys: torch.Tensor, layer: int) -> torch.Tensor:
        return torch.einsum("gqd,gnsd->gnqs", queries, keys).amax((2, 3))


register_lookup("best-key", BestKey)
