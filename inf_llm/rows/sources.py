"""From the attention that a row's blocks drew to the places that its reply rests on."""

from __future__ import annotations

from torch import Tensor

from ..lookup.tally import weights_of
from ..search.selection import Source, union
from ..settings.config import AttentionConfig

_LEAST_SHARE = 0.25  # Of the best block's score.
_DIGITS = 3  # Later ones are rounding noise, which differs between batch shapes and devices.


def drawn_on(drawn: Tensor, asked: int, config: AttentionConfig) -> tuple[Source, ...]:
    """Runs of blocks among the first `asked` tokens. Each scores as its best block, and the best of all scores 1."""
    size = config.block_size
    scores: list[float] = weights_of(drawn)[: -(-max(asked - config.n_init, 0) // size)].tolist()
    best = max(scores, default=0.0)
    starts = range(config.n_init, asked, size)
    return union(
        Source(start, min(start + size, asked), round(score / best, _DIGITS))
        for start, score in zip(starts, scores, strict=False)
        if score > _LEAST_SHARE * best
    )
