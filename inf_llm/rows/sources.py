"""From the attention that a row's blocks drew to the places that its reply rests on."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..lookup.tally import weights_of
from ..search.selection import Source, union
from ..settings.config import AttentionConfig

_LEAST_SHARE = 0.25  # Of the best block's score.
# A passage of a view is in sight twice, and only its stored copy is scored. A score is a share, squared.
_IN_VIEW_TIMES = 2**2
_DIGITS = 3  # Later ones are rounding noise, which differs between batch shapes and devices.


def drawn_on(drawn: Tensor, asked: int, in_view: Sequence[Source], config: AttentionConfig) -> tuple[Source, ...]:
    """Runs of blocks among the first `asked` tokens. Each scores as its best block, and the best of all scores 1."""
    size = config.block_size
    starts = range(config.n_init, asked, size)
    scores = [
        weight * _IN_VIEW_TIMES if _overlaps(range(start, start + size), in_view) else weight
        for start, weight in zip(starts, weights_of(drawn).tolist(), strict=False)
    ]
    best = max(scores, default=0.0)
    return union(
        Source(start, min(start + size, asked), round(score / best, _DIGITS))
        for start, score in zip(starts, scores, strict=False)
        if score > _LEAST_SHARE * best
    )


def _overlaps(tokens: range, passages: Sequence[Source]) -> bool:
    return any(passage.start < tokens.stop and tokens.start < passage.end for passage in passages)
