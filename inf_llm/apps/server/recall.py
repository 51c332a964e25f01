"""What the server keeps of the prompts that it has read."""

from __future__ import annotations

from collections.abc import Sequence

from ...generation.context import Context
from ...hf.patching.runner import Runner
from ...pieces.cuts import Piece, pieces_of
from ...pieces.store import PieceStore
from .callers import Caller
from .prefix_cache import PrefixCache
from .receipts import PieceReceipts


class Recall:
    """Whole beginnings and single pieces, within `max_bytes` of memory together.

    Given a store with a folder, the pieces lie there instead. The `runner` is made to use the store.
    """

    def __init__(self, runner: Runner, empty: Context, max_bytes: int, pieces: PieceStore | None) -> None:
        self.pieces = pieces or PieceStore()
        self.pieces.room.limit = max_bytes
        self.prefixes = PrefixCache(empty, self.pieces.room)
        self._runner = runner
        self._store = empty.history.store
        self._ways = empty.history.ways
        self._receipts = PieceReceipts(int(self.pieces.shelf.limit / max(self._store.bytes_per_token, 1)))
        runner.keep_pieces_in(self.pieces if self.pieces.shelf.limit else None)

    def note_read(self, ids: Sequence[int], caller: Caller, start: int) -> int:
        """Returns how many of the tokens from `start` on lie in pieces that this caller had sent before."""
        pieces = self._whole_pieces(ids)
        count = self._receipts.count(caller, ids, pieces, start)
        self._receipts.add(caller, ids, pieces)
        return count

    def _whole_pieces(self, ids: Sequence[int]) -> list[Piece]:
        """Those that a row with this prompt keeps in the store."""
        config = self._store.config
        body = ids[: max(len(ids) - config.closing, 0)]
        if not (self._store.reads_pieces and self._ways.at(len(ids)).stores_text) or config.fits(len(body)):
            return []
        assert self._runner.finder
        return [piece for piece in pieces_of(body, self._runner.finder.markup, config) if not piece.is_open]
