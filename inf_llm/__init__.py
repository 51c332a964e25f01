"""inf_llm lets a HuggingFace model read far past its trained window, with no training.

The names here are the public interface (docs/api.md). They are imported at first use, so that the command line
can answer without loading torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .apps.documents.document import Document
    from .apps.documents.ranker import Ranker
    from .apps.evaluation.tasks import register_metric
    from .generation.searcher import GreedySearch
    from .hf.api import estimate_memory, patch_hf, patch_settings, unpatch_hf
    from .hf.patching.cache import cache_stats, context_managers
    from .hf.quantization import quantize
    from .lookup.per_token import TokenLookup
    from .lookup.user import BlockLookup, register_lookup
    from .pieces.store import PieceStore
    from .rows.context_manager import ContextManager
    from .search.user import PassageSearch, register_search

__version__ = "0.1.0"
__all__ = [
    "BlockLookup",
    "ContextManager",
    "Document",
    "GreedySearch",
    "PassageSearch",
    "PieceStore",
    "Ranker",
    "TokenLookup",
    "cache_stats",
    "context_managers",
    "estimate_memory",
    "patch_hf",
    "patch_settings",
    "quantize",
    "register_lookup",
    "register_metric",
    "register_search",
    "unpatch_hf",
]
_HOMES = {
    "BlockLookup": "lookup.user",
    "ContextManager": "rows.context_manager",
    "Document": "apps.documents.document",
    "GreedySearch": "generation.searcher",
    "PassageSearch": "search.user",
    "PieceStore": "pieces.store",
    "Ranker": "apps.documents.ranker",
    "TokenLookup": "lookup.per_token",
    "cache_stats": "hf.patching.cache",
    "context_managers": "hf.patching.cache",
    "estimate_memory": "hf.api",
    "patch_hf": "hf.api",
    "patch_settings": "hf.api",
    "quantize": "hf.quantization",
    "register_lookup": "lookup.user",
    "register_metric": "apps.evaluation.tasks",
    "register_search": "search.user",
    "unpatch_hf": "hf.api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
