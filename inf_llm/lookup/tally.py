"""How much a reply has drawn on each block, from the scores that its tokens gave them.

Some heads rest on the same few blocks whatever is being said, so a plain sum would name those for every reply. A
token's score counts for as much as it stands out from the block's mean over the reply: `score * log(score / mean)`.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad


def tallied(scores: Tensor, earlier: Tensor | None) -> Tensor:
    """With one more token's `scores` [N]. A tally [3, N] has the count of tokens, and the sums of x and x log x."""
    tally = torch.stack([torch.ones_like(scores), scores, scores.xlogy(scores)])
    return tally if earlier is None else tally + pad(earlier, (0, len(scores) - earlier.shape[1]))


def weights_of(tally: Tensor) -> Tensor:
    """[N]. The mean counts one more token that looked at nothing, so that a single token's scores stand out too."""
    count, total, weighed = tally
    return weighed - total.xlogy(total / (count + 1))
