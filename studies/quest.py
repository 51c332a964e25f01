"""An example of a plugin: the lookup of Quest (Tang et al., 2024), for each token."""

import torch

from inf_llm import TokenLookup, register_lookup


class Quest(TokenLookup):
    """A block's score is an upper bound on its logits, from the least and the greatest of its keys in each channel."""

    def score(self, queries: torch.Tensor, keys: torch.Tensor, layer: int) -> torch.Tensor:
        low, high = keys[:, None].aminmax(dim=3)
        bounds = queries.clamp(min=0) @ high.mT + queries.clamp(max=0) @ low.mT
        return bounds.amax(2)  # The head that wants it most decides.


register_lookup("quest", Quest)
