"""Which beginnings and pieces each caller has sent itself. It is told of no others."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from ...pieces.cuts import Piece
from .callers import Caller

_MOST_OF_ONE = 64


class _Receipt(NamedTuple):
    caller: Caller
    length: int
    digest: bytes


class Receipts:
    """What a cache of `max_bytes` would hold if prompts shared nothing, and so what the real one still holds.

    The real one is never asked, since what it keeps depends on what prompts share: a caller could plant guesses at
    another's prompt, and see which outlive the rest. And only a whole earlier beginning counts. Callers cannot always
    be told apart, and a count of a part would let one spell out another's prompt, token by token.
    """

    def __init__(self, max_bytes: int) -> None:
        self._room = max_bytes
        self._sizes: dict[_Receipt, int] = {}  # The oldest first, here and below.
        self._by_caller: dict[Caller, list[_Receipt]] = {}

    def add(self, caller: Caller, tokens: array[int], size: int) -> None:
        receipt = _Receipt(caller, len(tokens), hashlib.sha256(tokens).digest())
        if receipt in self._sizes:
            self._remove(receipt)
        own = self._by_caller.setdefault(caller, [])
        own.append(receipt)
        self._sizes[receipt] = size
        self._room -= size
        if len(own) > _MOST_OF_ONE:
            self._remove(own[0])
        while self._room < 0:
            self._remove(next(iter(self._sizes)))

    def longest(self, caller: Caller, tokens: array[int]) -> int:
        """Of those with which the tokens begin."""
        running = hashlib.sha256()
        done = longest = 0
        for receipt in sorted(self._by_caller.get(caller, ())):
            running.update(tokens[done : receipt.length])
            done = receipt.length
            longest = done if running.digest() == receipt.digest else longest
        return longest

    def _remove(self, receipt: _Receipt) -> None:
        self._room += self._sizes.pop(receipt)
        self._by_caller[receipt.caller].remove(receipt)
        if not self._by_caller[receipt.caller]:
            del self._by_caller[receipt.caller]


class PieceReceipts:
    """What a store with room for `max_tokens` would hold if callers shared nothing. The real one is never asked.

    A count of pieces confirms a guess at a part of a prompt, so only a caller that `is_named` gets one.
    """

    def __init__(self, max_tokens: int) -> None:
        self._room = max_tokens
        self._lengths: dict[tuple[Caller, bytes], int] = {}  # The oldest first.

    def add(self, caller: Caller, ids: Sequence[int], pieces: Sequence[Piece]) -> None:
        for piece in pieces if caller.is_named else ():
            receipt = (caller, piece.digest(ids))
            self._room += self._lengths.pop(receipt, 0) - len(piece.tokens)
            self._lengths[receipt] = len(piece.tokens)
        while self._room < 0:
            self._room += self._lengths.pop(next(iter(self._lengths)))

    def count(self, caller: Caller, ids: Sequence[int], pieces: Sequence[Piece], start: int) -> int:
        """The tokens from `start` on that are in a piece which the caller has sent before."""
        known = (piece.tokens for piece in pieces if (caller, piece.digest(ids)) in self._lengths)
        return sum(len(range(max(tokens.start, start), tokens.stop)) for tokens in known)
