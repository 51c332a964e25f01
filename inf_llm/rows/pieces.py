"""Fills a row's body with pieces: each is copied from the store, or read as a short prompt of its own."""

from __future__ import annotations

from array import array
from collections.abc import Generator, Sequence

from torch import Tensor

from ..attention.copies import copy_in, copy_out
from ..attention.kv_cache import KVCache
from ..attention.scheduler import Chunk, Pass, in_chunks
from ..attention.steps import even_steps
from ..cache.allocators import HOST
from ..lookup.base import Role
from ..pieces.cuts import Piece, pieces_of
from ..pieces.shelf import Planes
from ..pieces.store import Reuse
from .body import Body, OpenPiece, Text
from .driver import Pause, Script
from .reading import Reading

_PROBE = tuple(range(8))  # Ids that any vocabulary has.
_SAMPLED_VALUES = 16


class PieceReading:
    """One call's work on a `body`. If the caller wants an output for each token, no piece can be reused."""

    def __init__(self, body: Body, text: Text, reading: Reading) -> None:
        self._body = body
        self._text = text
        self._reading = reading
        self._reuse = reading.reuse
        self._keys: dict[int, str] = {}  # Of the pieces that the store may have, by their first tokens.
        self._since = 0.0

    def up_to(self, stop: int) -> Script:
        body = self._body
        pieces = pieces_of(self._text.ids[:stop], self._reading.finder.markup, body.store.config)
        if body.num_tokens <= body.exact_until:
            body.keep_exact(pieces[0].tokens.stop)  # The first piece has no preface, so it is exact.
        todo = [piece for piece in pieces if piece.tokens.stop > body.num_tokens]
        if self._reuse and not todo[0].is_open:
            yield from self._introduce(self._reuse, pieces)
        with body.store.expecting(self._unread):
            while todo:
                # Rows take turns at a pause, so each finds what the others of its batch have just read.
                yield Pause(self._text.done_at(body.num_tokens))
                if planes := self._find(todo[0]):
                    self._append(todo.pop(0), planes, is_reused=True)
                    continue
                batch = self._batch(todo)
                yield from self._read(batch)
                del todo[: len(batch)]
        yield Pause(self._text.done_at(body.num_tokens))

    @property
    def _unread(self) -> int:
        return len(self._text.ids) - self._body.num_tokens

    def _introduce(self, reuse: Reuse, pieces: Sequence[Piece]) -> Script:
        """Name the pieces, and tell the store that they are in use."""
        behaviour = yield from self._behaviour()
        whole = (piece for piece in pieces if not piece.is_open)
        self._keys = {piece.tokens.start: reuse.key(behaviour, piece.digest(self._text.ids)) for piece in whole}
        self._since = reuse.store.shelf.touch(self._keys.values())

    def _behaviour(self) -> Generator[Pass, None, bytes]:
        """A few of the last layer's numbers for a fixed text, rounded. They tell of hooks, which no weight does."""
        reader = KVCache(self._body.store, is_scratch=True)
        steps = even_steps(len(_PROBE), Role.BULK, reader.store.config)
        yield Pass([Chunk(reader, steps, _PROBE, range(0))], is_packed=True)
        planes = copy_out(reader, range(len(_PROBE) - 1, len(_PROBE)))
        sample = _deepest(planes).flatten()[:_SAMPLED_VALUES]
        return repr(sample.bfloat16().tolist()).encode()

    def _find(self, piece: Piece) -> Planes | None:
        key = self._keys.get(piece.tokens.start)
        if not (self._reuse and key) or self._reading.wants_outputs:
            return None
        planes = self._reuse.store.shelf.get(key)
        return None if self._body.store.layout.ranks.any(planes is None) else planes

    def _batch(self, todo: Sequence[Piece]) -> list[Piece]:
        """The first piece, and as many of the next as fit its pass and are new too."""
        batch: list[Piece] = []
        size = 0
        for piece in todo:
            size += len(piece.preface) + len(piece.tokens)
            if batch and (size > self._reading.chunk_size or self._is_repeated(piece, batch) or self._find(piece)):
                break
            batch.append(piece)
        return batch

    def _is_repeated(self, piece: Piece, batch: Sequence[Piece]) -> bool:
        key = self._keys.get(piece.tokens.start)
        return key is not None and any(key == self._keys[earlier.tokens.start] for earlier in batch)

    def _read(self, batch: Sequence[Piece]) -> Script:
        readers = [self._reader_for(piece) for piece in batch]
        chunks = [chunk for piece, reader in zip(batch, readers, strict=True) for chunk in self._chunks(piece, reader)]
        passes = [chunks] if len(batch) > 1 else [[chunk] for chunk in chunks]
        for own in passes:
            yield Pass(own, horizon=len(self._text.ids), is_packed=True)
        for piece, reader in zip(batch, readers, strict=True):
            planes = copy_out(reader, range(len(piece.preface), len(piece.preface) + len(piece.tokens)))
            self._append(piece, planes, is_reused=False)
            self._keep(piece, planes)
            if piece.is_open:
                self._body.piece = OpenPiece(piece.tokens.start, len(piece.preface), reader)

    def _reader_for(self, piece: Piece) -> KVCache:
        """A cache for its short prompt. The row may have one that has read the start of it."""
        begun = self._body.piece
        if begun and (begun.start, begun.preface) == (piece.tokens.start, len(piece.preface)):
            return begun.reader.fork()
        return KVCache(self._body.store, is_scratch=True)

    def _chunks(self, piece: Piece, reader: KVCache) -> list[Chunk]:
        unread: array[int] = piece.prompt(self._text.ids)[reader.num_tokens :]
        own = self._text.split(piece.tokens.start, piece.tokens.stop)[1] if self._reading.wants_outputs else range(0)
        steps = even_steps(len(unread), Role.BULK, reader.store.config)
        return list(in_chunks(reader, steps, unread[: len(unread) - len(own)], own, self._reading.chunk_size))

    def _append(self, piece: Piece, planes: Planes, is_reused: bool) -> None:
        has = self._body.num_tokens - piece.tokens.start
        copy_in(self._body, {name: plane[:, has:] for name, plane in planes.items()})
        self._body.piece = None
        count = len(piece.tokens) - has
        self._body.tokens_reused += count * is_reused
        if self._reuse:
            self._reuse.store.tokens_reused += count * is_reused
            self._reuse.store.tokens_read += count * (not is_reused)

    def _keep(self, piece: Piece, planes: Planes) -> None:
        """Unless the rest of the row needs the memory, or the model has failed."""
        key = self._keys.get(piece.tokens.start)
        if not (self._reuse and key and _deepest(planes).isfinite().all()):
            return
        rest = self._body.store.footprint(self._body.store.config, [self._unread]).get(HOST, 0)
        size = sum(plane.nbytes for plane in planes.values())
        if self._reuse.store.leave_free(rest + size, self._since):
            self._reuse.store.shelf.put(key, planes, self._since)


def _deepest(planes: Planes) -> Tensor:
    """The last plane of the last layer, which all that went before bears on."""
    return planes[max(reversed(list(planes)), key=lambda name: int(name.partition(".")[0]))]
