"""A lookup of the user's own that chooses once for a whole step, and the names of both kinds."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from ..cache.layer import PagedLayer
from ..kernels.choice import highest, rank_key
from ..kernels.inputs import Inputs
from ..kernels.pages import to_device
from ..settings.config import LOOKUPS, USER_LOOKUPS
from .base import Carried, Span, Wave
from .per_token import TokenLookup
from .stepwise import StepwiseLookup


class BlockLookup(ABC):
    """Subclass it to choose the blocks that a step retrieves. It is made with no arguments, once for each pass."""

    @abstractmethod
    def score(self, queries: Tensor, keys: Tensor, layer: int) -> Tensor:
        """A score for each block, [G, N] or for all KV heads [N]. The best `topk` are retrieved, in the text's order.

        `keys` [G, N, S, D] are one row's N blocks. `queries` [G, Q, D] are those that probe, under their KV head. They
        are scaled and turned so that their products with the keys are the logits at the window's edge.
        """


def register_lookup(name: str, lookup: type[TokenLookup | BlockLookup]) -> None:
    """Let `lookup=name` choose this class, in `patch_hf` and in configs."""
    if not (isinstance(lookup, type) and issubclass(lookup, TokenLookup | BlockLookup)):
        raise ValueError(f"a lookup must be a subclass of inf_llm.TokenLookup or BlockLookup, not {lookup!r}")
    if not isinstance(name, str) or not name or name in LOOKUPS:
        raise ValueError(f"{name!r} cannot name a lookup of your own")
    USER_LOOKUPS[name] = lookup


class UserLookup(StepwiseLookup):
    """Serves a BlockLookup, a row at a time."""

    def __init__(self, carried: Sequence[Carried], waves: Sequence[Wave], inputs: Inputs) -> None:
        if probing := [span for wave in waves for span in wave.members if span.probes]:
            self._scorer: BlockLookup = USER_LOOKUPS[probing[0].table.pool.config.lookup]()

    def top_blocks(self, layer: PagedLayer, span: Span, probes: Tensor) -> Tensor:
        geometry = layer.geometry
        slots = span.table.blocks(span.scope.first_block)
        queries = geometry.rope.rotate_to(probes, layer.config.n_local).float() * geometry.scale
        queries = queries.unflatten(1, (geometry.kv_heads, -1)).transpose(0, 1).flatten(1, 2)
        keys = layer.keys(slots).unflatten(1, (len(slots), -1))
        scores = self._scores(geometry.ranks.joined(queries), geometry.ranks.joined(keys), layer.place)
        blocks = highest(rank_key(geometry.ranks.own(scores), bits=12), span.scope.count).sort().values
        return to_device(slots, blocks.device)[blocks]

    def _scores(self, queries: Tensor, keys: Tensor, layer: int) -> Tensor:
        scores = self._scorer.score(queries, keys, layer)
        shape = tuple(keys.shape[:2])
        if not isinstance(scores, Tensor) or scores.shape not in (shape, shape[1:]):
            raise ValueError(f"{type(self._scorer).__name__}.score must give numbers of shape {shape} or {shape[1:]}")
        if scores.isnan().any():
            raise ValueError(f"{type(self._scorer).__name__}.score gave NaN")
        return scores.float().expand(shape)

    def carried(self, row: int) -> Carried:
        return {}
