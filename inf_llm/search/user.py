"""A search of the user's own."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ..settings.config import USER_SEARCHES
from .index import TextIndex
from .words import Scores


class PassageSearch(ABC):
    """Subclass it to choose the passages of a view. It is made once, with no arguments, and serves all rows."""

    @abstractmethod
    def score(self, query: str, blocks: Sequence[str]) -> Sequence[float] | Tensor:
        """A number for each of a prompt's `blocks`, which are its text in order, 32 tokens at a time.

        The best are widened to whole sentences, and fill the view.
        """


def register_search(name: str, search: type[PassageSearch]) -> None:
    """Let `search=name` choose this class, in `patch_hf` and in configs."""
    if not (isinstance(search, type) and issubclass(search, PassageSearch)):
        raise ValueError(f"a search must be a subclass of inf_llm.PassageSearch, not {search!r}")
    if not isinstance(name, str) or not name:
        raise ValueError(f"{name!r} cannot name a search")
    USER_SEARCHES[name] = search


def user_scores(name: str, query: str, index: TextIndex) -> Scores:
    search = _instance(USER_SEARCHES[name])
    blocks = [index.text[start:stop] for start, stop in pairwise(index.edges)]
    given = search.score(query, blocks)
    try:
        scores = torch.as_tensor(given).detach().to("cpu", torch.float32).numpy()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{type(search).__name__}.score must give numbers: {error}") from error
    if scores.shape != (len(blocks),):
        raise ValueError(f"{type(search).__name__}.score must give {len(blocks)} numbers, not the shape {scores.shape}")
    if not np.isfinite(scores).all():
        raise ValueError(f"{type(search).__name__}.score gave NaN or an infinity")
    above_the_worst: Scores = scores - scores.min()
    return above_the_worst


@functools.cache
def _instance(search: type[PassageSearch]) -> PassageSearch:
    return search()
